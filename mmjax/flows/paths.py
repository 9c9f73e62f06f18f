"""Probability paths x_t = a·x0 + b·x1 + s·ε, and the flow-matching loss on them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mmjax.errors import UserError, look_up
from mmjax.fields import Batch, BatchLike, Field, Scalar, as_state, bind, per_example

type Path = Callable[[Array, float], tuple[ArrayLike, ArrayLike, ArrayLike]]

PATHS: dict[str, Path] = {
    "linear": lambda t, sigma: (1 - t, t, sigma),
    "target": lambda t, sigma: (1 - (1 - sigma) * t, t, 0),
    "variance_preserving": lambda t, sigma: (
        jnp.cos(jnp.pi / 2 * t),
        jnp.sin(jnp.pi / 2 * t),
        sigma,
    ),
    # The square root's slope is infinite at both ends, and t can be exactly 0.
    "schrodinger_bridge": lambda t, sigma: (1 - t, t, sigma * jnp.sqrt(t * (1 - t) + 1e-8)),
}


def interpolate(
    x0: BatchLike,
    x1: BatchLike,
    t: Float[ArrayLike, "*#batch"],
    *,
    path: str = "linear",
    sigma: float = 0.0,
    noise: BatchLike | None = None,
) -> tuple[Batch, Batch]:
    """Returns each pair's point x_t on a probability path, and its velocity dx_t/dt.

    - "linear": x_t = (1 - t)·x0 + t·x1 + sigma·ε
    - "target": x_t = (1 - (1 - sigma)·t)·x0 + t·x1
    - "variance_preserving": x_t = cos(πt/2)·x0 + sin(πt/2)·x1 + sigma·ε
    - "schrodinger_bridge": x_t = (1 - t)·x0 + t·x1 + sigma·√(t·(1 - t))·ε

    Args:
        x0: [batch, *shape], the noise.
        x1: [batch, *shape], the data.
        t: One time, or [batch] times.
        path: The name of one of the paths above.
        sigma: The path's noise level.
        noise: [batch, *shape], the standard normal ε. A nonzero `sigma` needs it, except on the
            "target" path.

    Returns:
        x_t and dx_t/dt, each [batch, *shape].

    Example:
        >>> x, dx_dt = mmjax.interpolate(np.zeros((1, 2)), np.full((1, 2), 4.0), 0.25)
        >>> x.tolist(), dx_dt.tolist()
        ([[1.0, 1.0]], [[4.0, 4.0]])
    """
    weights, x0, x1 = look_up(PATHS, path, "path"), as_state(x0), as_state(x1)
    if noise is None and sigma and path != "target":
        raise UserError(f"The {path} path with a nonzero sigma needs noise=.")

    def position(t: Array) -> Batch:
        a, b, s = weights(t, sigma)
        return a * x0 + b * x1 + (0 if noise is None else s * jnp.asarray(noise))

    t = per_example(jnp.asarray(t, x1.dtype), x1)
    return jax.jvp(position, (t,), (jnp.ones_like(t),))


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
