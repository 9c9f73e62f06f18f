"""The score corrector: a denoiser of the backward marginals at one noise level, sigma.

The network predicts -ε from x + sigma·ε, and the displacement is sigma times its output. That is
sigma² times the score, so a step of alpha = 1 is Tweedie's denoiser.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike, PRNGKeyArray, PyTree

from mmjax.correctors.network import NetworkCorrector, length
from mmjax.fields import Batch, BatchTimes, Field, Scalar, Time
from mmjax.flows.flow import Flow

_SIGMA = 0.1


def score_loss(
    network: Field, key: PRNGKeyArray, t: BatchTimes, backward: Batch, *cond: PyTree, sigma: float
) -> dict[str, Scalar]:
    """Denoising score matching on samples of the backward marginals at times `t`."""
    noise = jax.random.normal(key, backward.shape)
    return {"denoising": jnp.mean((network(t, backward + sigma * noise, *cond) + noise) ** 2)}


def score_displacement(network: Field, t: Time, x: Batch, *cond: PyTree, sigma: float) -> Batch:
    return sigma * network(t, x, *cond)


@dataclass(frozen=True, kw_only=True)
class ScoreCorrector(NetworkCorrector):
    """`sigma` is the noise level. By default it is a tenth of the spread of each marginal."""

    sigma: float | None = None

    sides: ClassVar[tuple[str, ...]] = ("backward",)

    def loss(self, scale: ArrayLike, network: Field, *arguments: Any) -> dict[str, Scalar]:
        return score_loss(network, *arguments, sigma=length(self.sigma, _SIGMA, scale))

    def displacement(self, scale: ArrayLike, network: Field, *arguments: Any) -> Batch:
        return score_displacement(network, *arguments, sigma=length(self.sigma, _SIGMA, scale))

    def nfe(self, flow: Flow) -> int:
        return 1
