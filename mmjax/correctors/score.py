"""The score corrector: a denoiser of the backward marginals at one noise level, sigma.

The network predicts -ε from x + sigma·ε, and the displacement is sigma times its output. That is
sigma² times the score, so a step of alpha = 1 is Tweedie's denoiser.
"""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from mmjax.fields import Batch, BatchTimes, Field, Scalar, Time


def score_loss(
    network: Field, key: PRNGKeyArray, t: BatchTimes, backward: Batch, *cond: PyTree, sigma: float
) -> dict[str, Scalar]:
    """Denoising score matching on samples of the backward marginals at times `t`."""
    noise = jax.random.normal(key, backward.shape)
    return {"denoising": jnp.mean((network(t, backward + sigma * noise, *cond) + noise) ** 2)}


def score_displacement(network: Field, t: Time, x: Batch, *cond: PyTree, sigma: float) -> Batch:
    return sigma * network(t, x, *cond)
