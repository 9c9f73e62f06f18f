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
    """Returns the conditional flow-matching loss of a batch of pairs.

    The loss is the mean of (network(t, x_t) - dx_t/dt)² over pairs and coordinates. Each pair gets
    its own time t, uniform on [0, 1], and x_t is its point on the path.

    Args:
        network: The model, `network(t, x)`, where t has shape [batch].
        key: The random key for the times and the path's noise.
        x0: [batch, *shape], the noise.
        x1: [batch, *shape], the data. Row i is paired with `x0[i]`: see `couple`.
        cond: A batched pytree, which the network gets as a third argument.
        path: The probability path, as in `interpolate`.
        sigma: The path's noise level, as in `interpolate`.

    Returns:
        A scalar.

    Example:
        >>> loss = mmjax.flow_matching_loss(lambda t, x: jnp.ones_like(x), key, x0, x0 + 1)
        >>> round(float(loss), 6)
        0.0
    """
    t = jax.random.uniform(key, (len(x1),))
    noise = jax.random.normal(jax.random.fold_in(key, 1), x1.shape) if sigma else None
    x, velocity = interpolate(x0, x1, t, path=path, sigma=sigma, noise=noise)
    return jnp.mean((bind(network, cond)(t, x) - velocity) ** 2)
