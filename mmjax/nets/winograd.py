"""3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3), for CPUs.

A convolution is a product of polynomials. So a tile of 4x4 outputs needs one matrix product over
the channels at each of 6x6 points, where the direct form needs 9 for each of 16 pixels.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float

_TILE, _SPAN = 4, 6
# With infinity, six points. These round five times less than whole numbers do.
_POINTS = (0, 5 / 8, -5 / 8, 3 / 2, -3 / 2)
# With fewer channels, or fewer pixels than a tile for 64 of them, transforms outweigh the saving.
LEAST_CHANNELS = 64


def _evaluation(terms: int) -> Float[np.ndarray, "6 terms"]:
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT = np.linalg.inv(_evaluation(_SPAN)).T.round(12)
_KERNEL = np.kron(_evaluation(3), _evaluation(3))
_OUTPUT = np.kron(_evaluation(_TILE), _evaluation(_TILE)).T


def convolve(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "3 3 inputs outputs"],
    *arguments: Any,
    **options: Any,
) -> Float[Array, "batch height width outputs"]:
    """`conv_general_dilated` at stride 1 and padding 1. Accelerators pick their own algorithm."""

    def direct(x: Array, kernel: Array) -> Array:
        return jax.lax.conv_general_dilated(x, kernel, *arguments, **options)

    if not LEAST_CHANNELS <= min(kernel.shape[2:]) < 4 * x.shape[1] * x.shape[2]:
        return direct(x, kernel)
    return jax.lax.platform_dependent(x, kernel, cpu=winograd, default=direct)


@jax.jit
def winograd(
    x: Float[Array, "batch height width inputs"], kernel: Float[Array, "3 3 inputs outputs"]
) -> Float[Array, "batch height width outputs"]:
    _, height, width, inputs = x.shape
    x = jnp.pad(x, [(0, 0), (1, 1 + -height % _TILE), (1, 1 + -width % _TILE), (0, 0)])
    # Without the barrier, XLA works out each of these six times.
    across = jax.lax.optimization_barrier(_transform(x, axis=2))
    tiles = _transform(across, axis=2)
    weights = (_KERNEL.astype(x.dtype) @ kernel.reshape(9, -1)).reshape(_SPAN**2, inputs, -1)
    products = tiles.reshape(_SPAN**2, -1, inputs) @ weights
    y = _OUTPUT.astype(x.dtype) @ products.reshape(_SPAN**2, -1)
    y = y.reshape(_TILE, _TILE, *tiles.shape[2:5], -1)
    return rearrange(y, "i j b h w c -> b (h i) (w j) c")[:, :height, :width]


def _transform(x: Array, axis: int) -> Array:
    """Returns, along a new first axis, the six values of each tile along `axis`."""
    tiles = x.shape[axis] // _TILE
    stop = _TILE * (tiles - 1) + 1
    pixels = [jax.lax.slice_in_dim(x, n, n + stop, _TILE, axis) for n in range(_SPAN)]
    sums = (
        [w * pixel for w, pixel in zip(row, pixels, strict=True) if w] for row in _INPUT.tolist()
    )
    return jnp.stack([sum(rest, first) for first, *rest in sums])
