"""The conditional flow-matching loss."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from mmjax.fields import Batch, Field, Scalar, per_example
from mmjax.flows.couplings import Coupling


def flow_matching_loss(
    network: Field, key: PRNGKeyArray, data: Batch, *, coupling: Coupling
) -> dict[str, Scalar]:
    """Regresses v(t, t·x1 + (1 - t)·x0) on x1 - x0, with noise x0 coupled to data x1."""
    noise_key, coupling_key, time_key = jax.random.split(key, 3)
    noise = jax.random.normal(noise_key, data.shape)
    noise = noise[coupling(coupling_key, noise, data)]
    t = jax.random.uniform(time_key, (len(data),))
    between = noise + per_example(t, data) * (data - noise)
    return {"flow_matching": jnp.mean((network(t, between) - (data - noise)) ** 2)}
