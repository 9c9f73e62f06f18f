"""Features that need no network: principal components, and the strength of fine detail."""

import math
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Float

type Rows = Float[np.ndarray, "count features"]

COMPONENTS = 64
# The detail's variance over the components'. With more, slight blur would outweigh better shapes.
_DETAIL_FRACTION = 0.02

Examples = Float[np.ndarray, "count *shape"]

_SCALES = 2
# A fraction of a band's variance. It keeps whitening from amplifying bands that hardly vary.
_RIDGE = 0.01


def leading_axes(rows: Rows, count: int) -> Float[np.ndarray, "size axes"]:
    """Returns the `count` leading principal axes of `rows`, as columns."""
    # Imported here because the import takes most of a second.
    from sklearn.utils.extmath import randomized_svd

    return randomized_svd(rows - rows.mean(axis=0), count, random_state=0)[2].T


def fit_features(data: Float[np.ndarray, "count *shape"]) -> Callable[[np.ndarray], Rows]:
    """Returns the map to the principal components, followed by features of any finer detail."""
    components = fit_components(data)
    if math.prod(data.shape[1:]) <= COMPONENTS:
        return components
    detail = _fit_detail(data)
    scale = np.sqrt(_DETAIL_FRACTION * components(data).var(axis=0).sum())

    def features(x: np.ndarray) -> Rows:
        # Data with fewer than 64 examples has fewer components.
        leading = components(x)
        filled = np.pad(leading, [(0, 0), (0, COMPONENTS - leading.shape[1])])
        return np.hstack([filled, scale * detail(x)])

    return features


def fit_components(data: Float[np.ndarray, "count *shape"]) -> Callable[[np.ndarray], Rows]:
    """Returns the map to the data's 64 leading principal components.

    Data of fewer dimensions keeps all its coordinates, and is filled up to 64 with random ReLU
    features of the form |w · x - b|. A Fréchet distance then sees more than two moments.
    """
    rows, random = np.reshape(data, (len(data), -1)), np.random.RandomState(0)
    centre, size = rows.mean(axis=0), rows.shape[1]
    rows = rows - centre
    if size >= COMPONENTS:
        axes = leading_axes(rows, COMPONENTS)
        return lambda x: (np.reshape(x, (len(x), -1)) - centre) @ axes

    directions = random.standard_normal((size, COMPONENTS - size)) / np.sqrt(size)
    biases = np.sum(rows[random.randint(len(rows), size=COMPONENTS - size)] * directions.T, axis=1)

    def features(x: np.ndarray) -> Rows:
        x = np.reshape(x, (len(x), -1)) - centre
        return np.hstack([x, np.abs(x @ directions - biases)])

    return features


def _fit_detail(data: Examples) -> Callable[[Examples], Float[np.ndarray, "count bands"]]:
    """Returns the map to the strength of each Haar band, whitened to a total variance ≤ 1.

    Whitening separates noise from texture, because in real images the bands rise and fall together.
    """
    strengths = _band_strengths(data)
    centre, spread = strengths.mean(axis=0), strengths.std(axis=0)
    spread = np.maximum(spread, 1e-3 * spread.max() + 1e-12)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(((strengths - centre) / spread).T)))
    whitening = axes / np.sqrt(len(axes) * (variances + _RIDGE)) / spread[:, None]
    return lambda x: ((_band_strengths(x) - centre) @ whitening).astype(np.float32)


def _band_strengths(x: Examples) -> Float[np.ndarray, "count bands"]:
    """Returns the mean absolute coefficient of each Haar band."""
    bands = [np.asarray(x)]
    for axis in range(1, x.ndim):
        bands = [part for band in bands for part in _haar_bands(band, axis)]
    # The last band is coarse along every axis, so it holds no detail.
    return np.stack([np.abs(band).reshape(len(x), -1).mean(axis=1) for band in bands[:-1]], axis=1)


def _haar_bands(x: Examples, axis: int) -> Iterator[Examples]:
    """Yields the Haar differences along `axis` at each scale, and then the coarse remainder."""
    for _ in range(_SCALES):
        if x.shape[axis] > 1:
            even, odd = (x.take(np.arange(n, x.shape[axis] // 2 * 2, 2), axis) for n in (0, 1))
            yield even - odd
            x = (even + odd) / 2
    yield x
