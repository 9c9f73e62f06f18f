"""Features for examples of any kind, from nothing but the data."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from jaxtyping import Float

from mmjax.metrics.detail import fit_detail

Rows: TypeAlias = Float[np.ndarray, "count features"]

COMPONENTS = 64
# Of the components' variance. At more, a slight smoothing outweighs a large gain in shapes.
_DETAIL_SHARE = 0.02


def leading_axes(rows: Rows, count: int) -> Float[np.ndarray, "size axes"]:
    # Imported here because it takes most of a second.
    from sklearn.utils.extmath import randomized_svd

    return randomized_svd(rows - rows.mean(axis=0), count, random_state=0)[2].T


def leave_detail(shape: tuple[int, ...]) -> bool:
    """Whether the principal components miss any of an example of this `shape`."""
    return math.prod(shape) > COMPONENTS


def fit_features(data: Float[np.ndarray, "count *shape"]) -> Callable[[np.ndarray], Rows]:
    """Returns the map to the principal components, and then any fine detail that they leave."""
    components = fit_components(data)
    if not leave_detail(data.shape[1:]):
        return components
    detail, scale = fit_detail(data), np.sqrt(_DETAIL_SHARE * components(data).var(axis=0).sum())

    def features(x: np.ndarray) -> Rows:
        # Fewer examples than that have fewer components.
        leading = components(x)
        filled = np.pad(leading, [(0, 0), (0, COMPONENTS - leading.shape[1])])
        return np.hstack([filled, scale * detail(x)])

    return features


def fit_components(data: Float[np.ndarray, "count *shape"]) -> Callable[[np.ndarray], Rows]:
    """Returns the map to the data's 64 leading principal components.

    Data of fewer dimensions keeps them all, and is filled up with hinges along random directions,
    so that a Fréchet distance sees more of it than two moments.
    """
    rows, random = np.reshape(data, (len(data), -1)), np.random.RandomState(0)
    centre, size = rows.mean(axis=0), rows.shape[1]
    rows = rows - centre
    if size >= COMPONENTS:
        axes = leading_axes(rows, COMPONENTS)
        return lambda x: (np.reshape(x, (len(x), -1)) - centre) @ axes

    directions = random.standard_normal((size, COMPONENTS - size)) / np.sqrt(size)
    corners = np.sum(rows[random.randint(len(rows), size=COMPONENTS - size)] * directions.T, axis=1)

    def features(x: np.ndarray) -> Rows:
        x = np.reshape(x, (len(x), -1)) - centre
        return np.hstack([x, np.abs(x @ directions - corners)])

    return features
