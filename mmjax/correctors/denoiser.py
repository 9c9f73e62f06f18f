"""The flow as its own denoiser: a corrector that needs no fitting.

It treats x / (1 + σ) as a sample at time t / (1 + σ), then takes one Euler step to t. For the path
t·data + (1 - t)·noise at t = 1, that is Tweedie's denoiser at the noise level σ.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jax.tree_util import Partial
from jaxtyping import ArrayLike, PyTree

from mmjax.correctors.interface import CorrectorMethod, FitContext
from mmjax.fields import Batch, Field, Params, Time
from mmjax.flows.flow import Flow
from mmjax.sampling.cost import declare_flops

# In reverse, a denoiser up to this sigma sharpens. A coarser one exaggerates shapes.
_SHARPENS_UP_TO = 0.1


@dataclass(frozen=True)
class Denoiser(CorrectorMethod):
    """`sigma` is the noise level that it removes."""

    sigma: float = 0.3

    sides: ClassVar[tuple[str, ...]] = ()

    def fit(self, context: FitContext) -> Params:
        return {}

    def build(self, params: Params, flow: Flow) -> Field:
        velocity = flow.velocity
        velocity = declare_flops(velocity, flow.nfe * flow.flops) if flow.flops else velocity
        return Partial(denoiser_displacement, velocity, np.float32(self.sigma))

    def cost(self, context: FitContext) -> float:
        return context.cost_of(self.build({}, context.flow))

    def nfe(self, flow: Flow) -> int:
        return flow.nfe

    def alpha_range(self) -> tuple[float, float]:
        return -1.0 if self.sigma <= _SHARPENS_UP_TO else 0.0, 1.0


def denoiser_displacement(
    velocity: Field, sigma: ArrayLike, t: Time, x: Batch, *cond: PyTree
) -> Batch:
    earlier, scaled = t / (1 + sigma), x / (1 + sigma)
    return scaled + (t - earlier) * velocity(earlier, scaled, *cond) - x
