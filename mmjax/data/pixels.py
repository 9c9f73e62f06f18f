"""Converts arrays of 3 or 4 axes to uint8 images, and tells them from other arrays."""

import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Real, UInt8

from mmjax.data.dataset import in_batches
from mmjax.errors import UserError

CHANNELS = (1, 3)
_IF_NOT_IMAGES = "If they are not images, set data.images=no, which keeps them as floats."
# In grey levels. It covers the rounding of float16.
_LEVEL_TOLERANCE = 0.15
# Fractions of a pixel range: the largest gap to its ends, and the smallest standard deviation.
_MAX_GAP, _MIN_CONTRAST = 0.02, 0.05
_MIN_SIDE = 5
# With no channel axis, [height, width] could be [time, features]. These sides suggest an image.
_MIN_GREY_SIDE, _MAX_GREY_ASPECT = 16, 2

_log = logging.getLogger(__name__)


class NotImagesError(UserError):
    """The array can't be read as images, and its shape doesn't suggest that it holds any."""


def as_uint8(
    pixels: Real[np.ndarray, "*shape"], ends: Sequence[float]
) -> UInt8[np.ndarray, "*shape"]:
    """Maps `ends`, the values of black and white, to 0 and 255, then rounds and clips."""
    return np.rint(_levels(pixels, ends)).clip(0, 255).astype(np.uint8)


def channels_last(
    images: Real[np.ndarray, "count *shape"], channels: str
) -> Real[np.ndarray, "count height width channels"]:
    if images.ndim > 4:
        raise NotImagesError(f"its shape, {images.shape}, has too many axes. {_IF_NOT_IMAGES}")
    if images.ndim == 3:
        if channels != "none" and (channels or images.shape[2] == 3):
            raise NotImagesError(
                f"its shape, {images.shape}, has no channel axis, or is one colour image. Save "
                "images as [count, height, width, 3], or for grey ones set data.channels=none. "
                + _IF_NOT_IMAGES
            )
        return images[..., None]
    layouts = {"last": images, "first": images.transpose(0, 2, 3, 1)}
    fitting = [n for n in layouts if layouts[n].shape[3] in CHANNELS and channels in ("", n)]
    if not fitting:
        raise NotImagesError(
            f"images need 1 or 3 channels, {channels or 'first or last'}, but the shape is "
            f"{images.shape}. {_IF_NOT_IMAGES} Save images with transparency as PNG files."
        )
    if len(fitting) > 1:
        raise NotImagesError(
            f"in the shape {images.shape}, the channels could be first or last. "
            f"Set data.channels to one of those. {_IF_NOT_IMAGES}"
        )
    return layouts[fitting[0]]


def infer_pixel_range(
    pixels: Real[np.ndarray, "count height width channels"],
    low: float,
    high: float,
    has_channel_axis: bool,
) -> tuple[int, int]:
    """Returns the standard range that `pixels` clearly have, given their extremes `low`, `high`."""
    first = next(in_batches(pixels))
    distinct = np.unique(first)
    # The levels of [-1, 1] are odd multiples of 1/255. A few values can be by chance, as 0.2 is.
    ranges = [(-1, 1)] * (low < 0 or len(distinct) >= 8) + [(0, 1)] + [(0, 255)] * (high > 16)
    # Allow half a grey level for rounding in the program that scaled the pixels.
    ranges = [r for r in ranges if np.abs(_levels(np.array([low, high]), r) - 127.5).max() < 128]
    for ends in ranges:
        if len(np.unique(as_uint8(distinct, ends))) == len(distinct) and _on_levels(pixels, ends):
            return ends
    # Rounding is lossy from here on, so both the shape and the values must look like images.
    short, long = sorted(pixels.shape[1:3])
    if image_shaped := short >= _MIN_SIDE and (has_channel_axis or short == long):
        for black, white in ranges:
            gap, span = max(low - black, white - high), white - black
            if gap < _MAX_GAP * span and first.std(dtype=float) > _MIN_CONTRAST * span:
                _log.warning(
                    "An array is read as images in [%d, %d], and rounded to 256 levels. %s",
                    *(black, white, _IF_NOT_IMAGES),
                )
                return black, white
    likely = image_shaped or (short >= _MIN_GREY_SIDE and long <= _MAX_GREY_ASPECT * short)
    raise (UserError if likely else NotImagesError)(
        f"its pixels run from {low:g} to {high:g}, and are not clearly those of images in [0, 1], "
        "[-1, 1] or [0, 255]. For images, set data.pixel_range to the values of black and white, "
        f"such as -1,1. {_IF_NOT_IMAGES}"
    )


def _on_levels(pixels: Real[np.ndarray, "count *shape"], ends: Sequence[float]) -> bool:
    """Whether every pixel is one of the 256 grey levels between `ends`."""
    levels = (_levels(batch, ends) for batch in in_batches(pixels))
    return all(np.abs(each - np.rint(each)).max() < _LEVEL_TOLERANCE for each in levels)


def _levels(
    pixels: Real[np.ndarray, "*shape"], ends: Sequence[float]
) -> Real[np.ndarray, "*shape"]:
    black, white = ends
    return (pixels.astype(np.float32) - black) * (255 / (white - black))
