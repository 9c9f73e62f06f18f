"""Robust standardisation, so that results depend on neither a column's units nor its outliers."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from mmjax.moments import has_channels_first

type Data = Float[np.ndarray, "count *shape"]

# In units of the scale. Beyond it, values are compressed logarithmically.
_KNEE = 5.0
_MAX_EXAMPLES = 5_000
_MIN_CORRELATION = 0.25
_MIN_POSITIONS = 16
# A longer last axis is treated as a width, and not as channels.
_MAX_CHANNELS = 16


class Scaling(NamedTuple):
    """z = (x - centre) / scale up to |z| = knee, and ±knee · (1 + log(|z| / knee)) beyond."""

    centre: Float[Array | np.ndarray, "*#shape"]
    scale: Float[Array | np.ndarray, "*#shape"]
    knee: Float[Array | np.ndarray, "*#shape"]

    def encode[Values: (Array, np.ndarray)](self, x: Values) -> Values:
        z = (x - self.centre) / self.scale
        xp = z.__array_namespace__()
        inner = xp.clip(z, -self.knee, self.knee)
        return inner * (1 + xp.log(xp.maximum(xp.abs(z) / self.knee, 1)))

    def decode[Values: (Array, np.ndarray)](self, z: Values) -> Values:
        xp = z.__array_namespace__()
        inner = xp.clip(z, -self.knee, self.knee)
        return self.centre + self.scale * inner * xp.exp(xp.abs(z - inner) / self.knee)


def fit_scaling(data: Data, spatial: bool = False) -> Scaling:
    """Fits a scale for each coordinate, or in `spatial` data one scale for each channel."""
    if not spatial:
        centre, scale, knee = np.median(data, axis=0), robust_spread(data), _KNEE
    else:
        channels = data.ndim > 2 and data.shape[-1] <= _MAX_CHANNELS
        pooled = tuple(range(data.ndim - channels))
        kept = data[:: -(-len(data) // _MAX_EXAMPLES)]
        kept = np.clip(kept, *np.quantile(kept, [0.005, 0.995], axis=pooled).astype(kept.dtype))
        centre = kept.mean(axis=0, dtype=float)
        scale = np.sqrt(np.square(kept - centre).mean(axis=pooled))
        knee = max(_KNEE, float(np.max(np.abs(kept - centre) / np.where(scale > 0, scale, 1))))
    parts = centre, np.where(scale > 0, scale, 1), knee
    return Scaling(*(np.broadcast_to(part, centre.shape).astype(np.float32) for part in parts))


def robust_spread(data: Data) -> Float[np.ndarray, "*shape"]:
    """The 68th percentile of the nonzero distances from the median, or 0 for a constant.

    It equals the standard deviation of a Gaussian, and is 1 for a binary column however rare its
    ones are.
    """
    distances = np.sort(np.abs(data - np.median(data, axis=0)), axis=0)
    ranks = len(data) - 1 - np.floor(0.32 * np.count_nonzero(distances, axis=0)).astype(int)
    return np.take_along_axis(distances, np.asarray(ranks)[None], axis=0)[0]


def is_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether examples of `shape` may be images with their few channels before their sides."""
    return has_channels_first(shape) and shape[0] <= _MAX_CHANNELS and shape[0] < shape[2]


def channels_last(x: np.ndarray) -> np.ndarray:
    """Returns a batch with any images' channels as its last axis."""
    return np.moveaxis(x, 1, -1) if is_channels_first(x.shape[1:]) else x


def is_spatial(data: Data) -> bool:
    """Whether examples are like images or signals: neighbours along their first axis correlate.

    Other arrays are treated as rows of unordered columns, whatever their shape.
    """
    if data.ndim < 3 or data.shape[1] < 2 or math.prod(data.shape[1:3]) < _MIN_POSITIONS:
        return False
    some = data[:: -(-len(data) // 500)]
    signs = np.sign(some - np.median(some, axis=0))
    agreement = signs[:, 1:] * signs[:, :-1]
    # For Gaussians, E[sign(a) · sign(b)] = 2 / π · arcsin(correlation).
    mean = agreement.sum() / max(np.count_nonzero(agreement), 1)
    return bool(np.sin(np.pi / 2 * mean) > _MIN_CORRELATION)
