"""The affine map that matches a batch's mean, and its variance by spatial frequency and channel.

Images, whose samples have three axes, are scaled in their orthonormal DCT, with one gain for each
channel and ring of frequencies. Other shapes get a gain for each coordinate. The exported
scheduler shares this file, so it imports no JAX, and `displacement` takes any library's arrays.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmjax.errors import UserError

# An array of NumPy, JAX or PyTorch.
type AnyArray = Any
# "shift" and "gain", each [*shape]. Axis k of a batch may have an orthonormal basis: "dct_k", or
# principal components "pca_k".
type Params = Mapping[str, AnyArray]

_BANDS_PER_OCTAVE = 3
# Where the samples have less than this fraction of the target's variance, they have only rounding.
_LEAST_VARIANCE = 1e-4
_VALUES_AT_ONCE = 2**20


def fit(
    samples: AnyArray, target: AnyArray, channels_last: bool | None = None
) -> dict[str, np.ndarray]:
    """Fits the map from the moments of `samples` to those of `target`.

    Args:
        samples: [count, *shape].
        target: [another count, *shape].
        channels_last: Whether images are [height, width, channels]. By default, the channels are
            the end axis that differs from the other two, or else the shorter one.

    Returns:
        The arrays that `displacement` takes, in float32.
    """
    samples, target = np.asarray(samples), np.asarray(target)
    shape = samples.shape[1:]
    if not shape or shape != target.shape[1:] or min(len(samples), len(target)) < 2:
        raise UserError(
            "Matching moments needs two batches of one shape, each of 2 or more examples, "
            f"not {samples.shape} and {target.shape}."
        )
    axes = _spatial_axes(shape, channels_last)
    dct = {f"dct_{axis}": _dct_matrix(samples.shape[axis]) for axis in axes}
    bands = _bands(shape, axes)
    counts = np.maximum(np.bincount(bands.ravel()), 1)

    def band_mean(values: np.ndarray) -> np.ndarray:
        return (np.bincount(bands.ravel(), values.ravel()) / counts)[bands][None]

    (mean, variance), (wanted_mean, wanted) = (mean_and_variance(dct, x) for x in (samples, target))
    variance, wanted = band_mean(variance), band_mean(wanted)
    varies = variance > _LEAST_VARIANCE * wanted
    gain = np.sqrt(np.divide(wanted, variance, out=np.ones_like(wanted), where=varies))
    shift = wanted_mean - gain * mean
    # The means' sampling noise would be one fixed pattern in every sample, so each band of the
    # shift is shrunk towards 0 by the fraction of its power that this noise explains.
    noise = wanted / len(target) + gain**2 * variance / len(samples)
    power = band_mean(shift**2)
    shift *= np.divide(power - noise, power, out=np.zeros_like(power), where=power > noise)
    params = dct | {"gain": gain[0], "shift": transform(dct, shift, inverse=True)[0]}
    return {name: np.ascontiguousarray(array, np.float32) for name, array in params.items()}


def displacement(params: Params, x: AnyArray) -> AnyArray:
    """Returns the move of each of `x`, [batch, *shape]. `params` holds arrays of x's library."""
    scaled = (params["gain"] - 1) * transform(params, x)
    return params["shift"] + transform(params, scaled, inverse=True)


def corrector(params: Params, t: AnyArray, x: AnyArray, *cond: Any) -> AnyArray:
    """`displacement` as a corrector. Export knows it as `Partial(corrector, params)`."""
    return displacement(params, x)


def transform(params: Params, x: AnyArray, inverse: bool = False) -> AnyArray:
    """Returns the coefficients of a batch in the bases of `params`, or the batch from those."""
    for axis in range(1, x.ndim):
        if (matrix := params.get(f"dct_{axis}", params.get(f"pca_{axis}"))) is not None:
            x = (x.swapaxes(axis, -1) @ (matrix if inverse else matrix.T)).swapaxes(axis, -1)
    return x


def mean_and_variance(basis: Params, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mean and variance of each coefficient, from a few examples at a time."""
    mean, squares = x.mean(axis=0, dtype=float, keepdims=True), np.zeros(x.shape[1:])
    rows = max(1, _VALUES_AT_ONCE // mean.size)
    for start in range(0, len(x), rows):
        squares += np.square(transform(basis, x[start : start + rows] - mean)).sum(axis=0)
    if not np.isfinite(squares).all():
        raise UserError("Matching moments needs finite values, but a batch has NaN or infinity.")
    return transform(basis, mean), squares / (len(x) - 1)


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Whether an image of `shape` is [channels, height, width], as in PyTorch."""
    return len(shape) == 3 and (
        shape[1] == shape[2] or (shape[0] != shape[1] and shape[0] <= shape[2])
    )


def _spatial_axes(shape: tuple[int, ...], channels_last: bool | None) -> tuple[int, ...]:
    """Returns the axes of a batch along which its images extend."""
    if len(shape) != 3:
        return ()
    if channels_last is None:
        channels_last = not has_channels_first(shape)
    return (1, 2) if channels_last else (2, 3)


def _dct_matrix(size: int) -> np.ndarray:
    """The orthonormal DCT-II, as [frequency, position]."""
    matrix = np.cos(np.pi / size * np.outer(np.arange(size), np.arange(size) + 0.5))
    return matrix / np.linalg.norm(matrix, axis=1, keepdims=True)


def _bands(shape: tuple[int, ...], axes: tuple[int, ...]) -> np.ndarray:
    """Numbers the coefficients, with one number for all that share a gain."""
    if not axes:
        return np.arange(np.prod(shape)).reshape(shape)
    indices = dict(enumerate(np.indices(shape, sparse=True), start=1))
    rows, columns = (indices.pop(axis) for axis in axes)
    (channels,) = indices.values()
    radius = max(rows.size, columns.size) * np.hypot(rows / rows.size, columns / columns.size)
    return np.rint(_BANDS_PER_OCTAVE * np.log2(1 + radius)).astype(int) * channels.size + channels
