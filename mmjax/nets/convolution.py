"""Faster forms of a wide 3x3 convolution for CPUs. Accelerators choose their own algorithm.

Winograd's F(4x4, 3x3) treats a convolution as a product of polynomials. A tile of 4x4 outputs then
needs 6 x 6 matrix products over the channels, where the direct form needs 9 x 16.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

type Maps = Float[Array, "batch height width channels"]
type Kernel = Float[Array, "rows columns inputs outputs"]

_BORDERS = {"VALID": 0, "SAME": 1, ((1, 1), (1, 1)): 1}
_TILE, _SPAN = 4, 6
# With infinity, these are the six interpolation points. They are near 1, so powers stay small.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# With fewer channels, moving the data takes longer than multiplying it.
MIN_CHANNELS = 64


def _evaluation(terms: int) -> Float[np.ndarray, "6 terms"]:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(_SPAN)).T.round(12)
_KERNEL = np.kron(_evaluation(3), _evaluation(3))
_OUTPUT = _evaluation(_TILE).T


def convolve(
    x: Maps, kernel: Kernel, strides: Any, padding: Any, *arguments: Any, **options: Any
) -> Maps:
    """`conv_general_dilated`, for a Linen convolution with no dilation or groups."""

    def direct(x: Maps, kernel: Kernel) -> Maps:
        return jax.lax.conv_general_dilated(x, kernel, strides, padding, *arguments, **options)

    border = _BORDERS.get(padding if isinstance(padding, str) else tuple(padding))
    usual = kernel.shape[:2] == (3, 3) and set(strides) == {1}
    if border is None or not usual or (channels := min(kernel.shape[2:])) < MIN_CHANNELS:
        return direct(x, kernel)
    # With few tiles, transforming the kernel takes longer than it saves.
    form = _winograd if channels < 4 * x.shape[1] * x.shape[2] else _by_patches
    return jax.lax.platform_dependent(x, kernel, cpu=partial(form, border), default=direct)


def _by_patches(border: int, x: Maps, kernel: Kernel) -> Maps:
    """The direct form as one matrix product (im2col), whose gradient is faster in XLA."""
    height, width = (side + 2 * border - 2 for side in x.shape[1:3])
    x = jnp.pad(x, [(0, 0), (border, border), (border, border), (0, 0)])
    shifted = [x[:, i : i + height, j : j + width] for i, j in np.ndindex(3, 3)]
    return jnp.concatenate(shifted, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


@jax.jit(static_argnums=0)
def _winograd(border: int, x: Maps, kernel: Kernel) -> Maps:
    height, width = (side + 2 * border - 2 for side in x.shape[1:3])
    to_whole_tiles = [(border, border + -side % _TILE) for side in (height, width)]
    x = jnp.pad(x, [(0, 0), *to_whole_tiles, (0, 0)])
    # Without the barriers, XLA recomputes each sum wherever it is read.
    x = optimization_barrier(_combine(_INPUT, _tile_pixels(x, axis=2), 0))
    tiles = _combine(_INPUT, _tile_pixels(x, axis=2), 0)
    weights = _KERNEL.astype(x.dtype) @ kernel.reshape(9, -1)
    # Keep the tiles' axes separate: under vmap, merging them would copy the whole array.
    y = jnp.einsum("ijbhwc,ijco->ijbhwo", tiles, weights.reshape(_SPAN, _SPAN, *kernel.shape[2:]))
    y = optimization_barrier(_combine(_OUTPUT, jnp.unstack(y, axis=1), 4))
    y = _combine(_OUTPUT, jnp.unstack(y), 2)
    return rearrange(y, "b h i w j c -> b (h i) (w j) c")[:, :height, :width]


def _tile_pixels(x: Array, axis: int) -> list[Array]:
    """Returns the first pixel of every tile along `axis`, then the second, up to the sixth."""
    stop = x.shape[axis] - _SPAN + 1
    return [jax.lax.slice_in_dim(x, n, n + stop, _TILE, axis) for n in range(_SPAN)]


def _combine(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """Stacks `matrix @ parts` along `axis`. It is written as sums, which need no transposes."""
    rows = ([w * part for w, part in zip(row, parts, strict=True) if w] for row in matrix.tolist())
    return jnp.stack([sum(rest, first) for first, *rest in rows], axis)
