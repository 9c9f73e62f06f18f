"""One step of the sliced-Wasserstein flow, on directions that the caller gives."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mmjax.errors import UserError
from mmjax.fields import as_state
from mmjax.sliced.transport import MapOptions, Maps, fit_maps

# Only this many directions are projected at a time, so memory doesn't grow with their number.
_BLOCK = 384
_PARTICLES_AT_ONCE = 2_000


def step(
    particles: Float[ArrayLike, "n d"],
    data: Float[ArrayLike, "m d"],
    directions: Float[ArrayLike, "H d"],
    step_size: Float[ArrayLike, ""] = 1.0,
    *,
    knots: int = 32,
) -> Float[Array, "n d"]:
    """Takes one step of the sliced-Wasserstein flow, along given directions.

    x ← x + step_size · (d / H) · Wᵀ(T(Wx) - Wx)

    W holds the H directions, scaled to unit length. T is the 1-D optimal transport from the
    particles to the data along each direction. Repeated steps are stable for a `step_size` of up to
    about H / (H + d).

    Args:
        particles: [n, d], the points to move.
        data: [m, d], the target examples.
        directions: [H, d], the directions to project on.
        step_size: The step size. With d orthogonal directions, 1 is the full transport.
        knots: The number of quantiles between which T is linear. With n or more, T is exact.

    Returns:
        [n, d], the moved particles.

    Example:
        >>> moved = mmjax.swf.step(x0, x0 + 3, np.eye(2), knots=64)
        >>> bool(jnp.allclose(moved, x0 + 3, atol=1e-4))
        True
    """
    x, target, lines = (as_state(array) for array in (particles, data, directions))
    shapes = [array.shape for array in (x, target, lines)]
    if any(len(shape) != 2 or 0 in shape or shape[1] != x.shape[-1] for shape in shapes):
        raise UserError(f"Expected the shapes [n, d], [m, d] and [H, d], not {shapes}.")
    if knots < 2:
        raise UserError(f"knots must be 2 or more, not {knots}.")
    lines /= jnp.linalg.norm(lines, axis=1, keepdims=True).clip(1e-30)
    moved, scale = jnp.copy(x), step_size * x.shape[1] / len(lines)
    for block in jnp.array_split(lines, -(-len(lines) // _BLOCK)):
        projections = _project(block, x)
        maps = fit_maps(projections, _project(block, target), MapOptions(knots))
        moved = _add_moves(moved, scale * block, maps, projections)
    return moved


@jax.jit
def _project(block: Float[Array, "h d"], x: Float[Array, "n d"]) -> Float[Array, "h n"]:
    return block @ x.T


@jax.jit(donate_argnums=0)
def _add_moves(
    x: Float[Array, "n d"], block: Float[Array, "h d"], maps: Maps, projections: Float[Array, "h n"]
) -> Float[Array, "n d"]:
    # In chunks: on a CPU, allocating all the moves at once takes nearly as long as computing them.
    size = min(_PARTICLES_AT_ONCE, len(x))

    def add(chunk: Array, x: Float[Array, "n d"]) -> Float[Array, "n d"]:
        start = jnp.minimum(chunk * size, len(x) - size)
        moves = maps(jax.lax.dynamic_slice_in_dim(projections, start, size, axis=1))
        # The last chunk may overlap the previous chunk.
        moves = jnp.where(start + jnp.arange(size) >= chunk * size, moves, 0)
        moved = jax.lax.dynamic_slice_in_dim(x, start, size) + moves.T @ block
        return jax.lax.dynamic_update_slice_in_dim(x, moved, start, axis=0)

    return jax.lax.fori_loop(0, -(-len(x) // size), add, x)
