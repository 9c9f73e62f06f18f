"""A flow as the corrector: an OT-CFM from forward to backward samples at one time.

It has a time of its own, from 0 to 1, and ignores conditions.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from jaxtyping import ArrayLike

from mmjax.correctors.network import NetworkCorrector
from mmjax.fields import Batch, Field, Scalar
from mmjax.flows.couplings import couple
from mmjax.flows.flow import Flow
from mmjax.flows.paths import flow_matching_loss
from mmjax.solvers.integrate import time_grid, trajectory


@dataclass(frozen=True, kw_only=True)
class FlowCorrector(NetworkCorrector):
    """`steps` are its own midpoint steps. The paper's 2, 6 and 20 NFE are 1, 3 and 10 of them."""

    steps: int = 3

    is_transport: ClassVar[bool] = True
    single_time: ClassVar[bool] = True

    def prepare(self, rng: np.random.Generator, batch: tuple[Any, ...]) -> tuple[Any, ...]:
        t, backward, forward, *_ = batch
        return t, backward, couple(rng, forward, backward)

    def loss(self, scale: ArrayLike, network: Field, *arguments: Any) -> dict[str, Scalar]:
        key, _, backward, forward = arguments
        return {"flow_matching": flow_matching_loss(network, key, forward, backward)}

    def displacement(self, scale: ArrayLike, network: Field, *arguments: Any) -> Batch:
        _, x, *_ = arguments
        return trajectory(network, x, time_grid(self.steps), "midpoint")[-1] - x

    def nfe(self, flow: Flow) -> int:
        return 2 * self.steps
