"""The Inception network that defines FID: TensorFlow's graph of 2015-12-05.

Layers have the names that the standard weights file gives them. Batch normalisation is frozen, so
it is folded into each convolution's weight and bias.
"""

from functools import partial

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from mmjax.nets.convolution import Maps, convolve

SIDE = 299
_POINT, _SQUARE, _ROW, _COLUMN = (1, 1), (3, 3), (1, 7), (7, 1)

# Every stride of 2 is unpadded, and padding never counts in an average.
_downsample = partial(nn.max_pool, window_shape=_SQUARE, strides=(2, 2))
_average = partial(nn.avg_pool, window_shape=_SQUARE, padding="SAME", count_include_pad=False)
_maximum = partial(nn.max_pool, window_shape=_SQUARE, padding="SAME")


class Inception(nn.Module):
    """Maps RGB images of any size to the 2,048 features of the last pooling layer."""

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch height width 3"]) -> Float[Array, "batch 2048"]:
        h = (resize_as_tensorflow_1(images) - 128) / 128
        h = _unit(h, "Conv2d_1a_3x3", 32, _SQUARE, stride=2)
        h = _unit(h, "Conv2d_2a_3x3", 32, _SQUARE, padding="VALID")
        h = _downsample(_unit(h, "Conv2d_2b_3x3", 64, _SQUARE))
        h = _unit(h, "Conv2d_3b_1x1", 80)
        h = _downsample(_unit(h, "Conv2d_4a_3x3", 192, _SQUARE, padding="VALID"))
        for letter, pooled in zip("bcd", (32, 64, 64), strict=True):
            h = _block_35(h, f"Mixed_5{letter}.branch", pooled)
        h = _reduce_to_17(h, "Mixed_6a.branch")
        for letter, inner in zip("bcde", (128, 160, 160, 192), strict=True):
            h = _block_17(h, f"Mixed_6{letter}.branch", inner)
        h = _reduce_to_8(h, "Mixed_7a.branch")
        h = _block_8(h, _average(h), "Mixed_7b.branch")
        h = _block_8(h, _maximum(h), "Mixed_7c.branch")
        return h.mean(axis=(1, 2))


def resize_as_tensorflow_1(images: UInt8[Array, "batch height width channels"]) -> Maps:
    """Bilinear, with no half-pixel offset and no antialiasing. Any other resize changes FID."""
    x = images.astype(jnp.float32)
    for axis, trailing in [(2, (1,)), (1, (1, 1))]:
        size = x.shape[axis]
        fraction, before = np.modf(np.arange(SIDE, dtype=np.float32) * np.float32(size / SIDE))
        low, high = (x.take(before.astype(int) + n, axis, mode="clip") for n in (0, 1))
        x = low + (high - low) * fraction.reshape(-1, *trailing)
    return x


def _unit(
    h: Maps,
    name: str,
    channels: int,
    window: tuple[int, int] = _POINT,
    stride: int = 1,
    padding: str = "SAME",
) -> Maps:
    padding = padding if stride == 1 else "VALID"
    conv = nn.Conv(channels, window, stride, padding, conv_general_dilated=convolve, name=name)
    return nn.relu(conv(h))


def _chain(h: Maps, name: str, *units: tuple) -> Maps:
    for number, unit in enumerate(units, 1):
        h = _unit(h, f"{name}_{number}", *unit)
    return h


def _join(*branches: Maps) -> Maps:
    return jnp.concatenate(branches, axis=-1)


def _block_35(h: Maps, name: str, pooled: int) -> Maps:
    return _join(
        _unit(h, f"{name}1x1", 64),
        _chain(h, f"{name}5x5", (48,), (64, (5, 5))),
        _chain(h, f"{name}3x3dbl", (64,), (96, _SQUARE), (96, _SQUARE)),
        _unit(_average(h), f"{name}_pool", pooled),
    )


def _reduce_to_17(h: Maps, name: str) -> Maps:
    return _join(
        _unit(h, f"{name}3x3", 384, _SQUARE, stride=2),
        _chain(h, f"{name}3x3dbl", (64,), (96, _SQUARE), (96, _SQUARE, 2)),
        _downsample(h),
    )


def _block_17(h: Maps, name: str, inner: int) -> Maps:
    row, column = (inner, _ROW), (inner, _COLUMN)
    return _join(
        _unit(h, f"{name}1x1", 192),
        _chain(h, f"{name}7x7", (inner,), row, (192, _COLUMN)),
        _chain(h, f"{name}7x7dbl", (inner,), column, row, column, (192, _ROW)),
        _unit(_average(h), f"{name}_pool", 192),
    )


def _reduce_to_8(h: Maps, name: str) -> Maps:
    return _join(
        _chain(h, f"{name}3x3", (192,), (320, _SQUARE, 2)),
        _chain(h, f"{name}7x7x3", (192,), (192, _ROW), (192, _COLUMN), (192, _SQUARE, 2)),
        _downsample(h),
    )


def _block_8(h: Maps, pooled: Maps, name: str) -> Maps:
    def fork(h: Maps, name: str) -> Maps:
        return _join(_unit(h, f"{name}a", 384, (1, 3)), _unit(h, f"{name}b", 384, (3, 1)))

    return _join(
        _unit(h, f"{name}1x1", 320),
        fork(_chain(h, f"{name}3x3", (384,)), f"{name}3x3_2"),
        fork(_chain(h, f"{name}3x3dbl", (448,), (384, _SQUARE)), f"{name}3x3dbl_3"),
        _unit(pooled, f"{name}_pool", 192),
    )
