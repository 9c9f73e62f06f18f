"""The conditional flow-matching loss."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from mmjax.fields import Batch, Field, Scalar, bind
from mmjax.flows.paths import interpolate


def flow_matching_loss(
    network: Field,
    key: PRNGKeyArray,
    x0: Batch,
    x1: Batch,
    cond: PyTree | None = None,
    *,
    path: str = "linear",
    sigma: float = 0.0,
) -> Scalar:
    """Regresses `network(t, x)` on the velocity of each pair's path, at a random time for each."""
    t = jax.random.uniform(key, (len(x1),))
    noise = jax.random.normal(jax.random.fold_in(key, 1), x1.shape) if sigma else None
    x, velocity = interpolate(x0, x1, t, path=path, sigma=sigma, noise=noise)
    return jnp.mean((bind(network, cond)(t, x) - velocity) ** 2)
