"""The conditional flow-matching loss."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mmjax.fields import Batch, Field, Scalar, per_example


def flow_matching_loss(
    network: Field, key: PRNGKeyArray, noise: Batch, data: Batch
) -> dict[str, Scalar]:
    """Regresses v(t, t·x1 + (1 - t)·x0) on x1 - x0, for pairs of noise x0 and data x1."""
    t = jax.random.uniform(key, (len(data),))
    between = noise + per_example(t, data) * (data - noise)
    return {"flow_matching": jnp.mean((network(t, between) - (data - noise)) ** 2)}
