"""Probability paths: x(t) = a·x0 + b·x1 + s·ε. Each gives (a, b, s), and autodiff the velocity."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mmjax.errors import UserError, look_up
from mmjax.fields import Batch, BatchLike, as_state, per_example

Path: TypeAlias = Callable[[Array, float], tuple[ArrayLike, ArrayLike, ArrayLike]]

PATHS: dict[str, Path] = {
    "linear": lambda t, sigma: (1 - t, t, sigma),
    "target": lambda t, sigma: (1 - (1 - sigma) * t, t, 0),
    "variance_preserving": lambda t, sigma: (
        jnp.cos(jnp.pi / 2 * t),
        jnp.sin(jnp.pi / 2 * t),
        sigma,
    ),
    # The root's slope is infinite at both ends, and a time of exactly 0 does get drawn.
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
    """Returns the point of each pair's path at time `t`, and its velocity there.

    `noise` is the standard normal ε, which a nonzero `sigma` needs except on the target path.
    """
    weights, x0, x1 = look_up(PATHS, path, "path"), as_state(x0), as_state(x1)
    if noise is None and sigma and path != "target":
        raise UserError(f"The {path} path with a nonzero sigma needs noise=.")

    def position(t: Array) -> Batch:
        a, b, s = weights(t, sigma)
        return a * x0 + b * x1 + (0 if noise is None else s * jnp.asarray(noise))

    t = per_example(jnp.asarray(t, x1.dtype), x1)
    return jax.jvp(position, (t,), (jnp.ones_like(t),))
