"""Regions of the data, including small ones, and the number of samples in each."""

import warnings
from collections.abc import Callable

import numpy as np
from jaxtyping import Array, Float, Int

from mmjax.metrics.components import Rows

_EXAMPLES_PER_CLUSTER = 20
# The centroid of fewer points would be little more than a copy of one point.
_MIN_CLUSTER_SIZE = 5
_REGIONS = 64
_TAIL = 0.01


def cluster(rows: Rows, most: int) -> Float[np.ndarray, "clusters features"]:
    """Returns up to `most` k-means centroids. With k-means++, even a rare distant mode gets one."""
    # Imported here because the import takes a second, and sampling doesn't need it.
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    count = np.clip(len(rows) // _EXAMPLES_PER_CLUSTER, 1, most)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        found = KMeans(count, n_init=1, max_iter=30, random_state=0).fit(rows)
    return found.cluster_centers_[np.bincount(found.labels_, minlength=count) >= _MIN_CLUSTER_SIZE]


def nearest_centroid[Values: (Array, np.ndarray)](
    rows: Values, centroids: Float[Array | np.ndarray, "clusters features"]
) -> Values:
    return (rows @ centroids.T - (centroids**2).sum(axis=1) / 2).argmax(axis=1)


def fit_regions(data: Rows) -> Callable[[Rows], Int[np.ndarray, " regions"]]:
    """Returns the map from rows to their counts in k-means cells and in each column's two tails."""
    centroids, (low, high) = cluster(data, _REGIONS), np.quantile(data, [_TAIL, 1 - _TAIL], axis=0)

    def counts(rows: Rows) -> Int[np.ndarray, " regions"]:
        cells = np.bincount(nearest_centroid(rows, centroids), minlength=len(centroids))
        return np.concatenate([cells, np.sum(rows < low, axis=0), np.sum(rows > high, axis=0)])

    return counts
