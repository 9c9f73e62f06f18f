"""How much fine detail examples have, which their leading principal components don't show."""

from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

Examples = Float[np.ndarray, "count *shape"]

_SCALES = 2
# Of a band's variance. It keeps the whitening from stretching what hardly varies.
_RIDGE = 0.01


def fit_detail(data: Examples) -> Callable[[Examples], Float[np.ndarray, "count bands"]]:
    """Returns the map to the strength of each Haar band, whitened to a total variance of 1 at most.

    Whitening is what tells grain from texture: in real images the bands rise and fall together.
    """
    strengths = _strengths(data)
    centre, spread = strengths.mean(axis=0), strengths.std(axis=0)
    spread = np.maximum(spread, 1e-3 * spread.max() + 1e-12)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(((strengths - centre) / spread).T)))
    whitening = axes / np.sqrt(len(axes) * (variances + _RIDGE)) / spread[:, None]
    return lambda x: ((_strengths(x) - centre) @ whitening).astype(np.float32)


def _strengths(x: Examples) -> Float[np.ndarray, "count bands"]:
    bands = [np.asarray(x)]
    for axis in range(1, x.ndim):
        bands = [part for band in bands for part in _split(band, axis)]
    # The last is coarse along every axis.
    return np.stack([np.abs(band).reshape(len(x), -1).mean(axis=1) for band in bands[:-1]], axis=1)


def _split(x: Examples, axis: int) -> Iterator[Examples]:
    """Yields the differences of neighbours along `axis` at each scale, and then what is left."""
    for _ in range(_SCALES):
        if x.shape[axis] > 1:
            even, odd = (x.take(np.arange(n, x.shape[axis] // 2 * 2, 2), axis) for n in (0, 1))
            yield even - odd
            x = (even + odd) / 2
    yield x
