"""Finds the data's well-separated modes, and moves samples between modes to fix their weights.

1-D maps move mass across a gap only slowly, and leave some of the mass in the gap.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse.csgraph import connected_components

from mmjax.metrics.components import Rows, leading_axes
from mmjax.metrics.regions import cluster, nearest_centroid
from mmjax.metrics.scaling import Scaling, fit_scaling, robust_spread
from mmjax.sliced.means import MIN_GROUP_SIZE, Groups

Counts = Int[np.ndarray, " modes"]

_CLUSTERS = 24
_RESCALINGS = 2
_RARE = 0.02
_COMPONENTS, _MAX_VALUES = 8, 2**24
# A mode with a smaller fraction of the data counts as outliers.
_MIN_MODE_FRACTION = 0.002
# Two clusters merge if the density between them reaches this fraction of that at a centre.
_VALLEY = 0.2
# In a mode's standardised units. A sample further out may be in a rarer mode, and is not moved.
_MAX_MOVED_DISTANCE = 8.0
# `transfer` cuts each unit of the sum of a sample's standardised coordinates into so many bands.
_BANDS = 32


class Modes(NamedTuple):
    """A point belongs to the mode of the nearest centroid. `within` standardises each mode."""

    scaling: Scaling
    centroids: Float[Array | np.ndarray, "clusters size"]
    mode_of_cluster: Int[Array | np.ndarray, " clusters"]
    within: Scaling

    @property
    def number(self) -> int:
        return len(self.within.centre)

    def assign(self, x: Float[Array | np.ndarray, "batch size"]) -> Int[Array, " batch"]:
        nearest = nearest_centroid(self.scaling.encode(jnp.asarray(x)), self.centroids)
        return jnp.asarray(self.mode_of_cluster)[nearest]

    def scaling_of(self, modes: Int[Array, " batch"]) -> Scaling:
        return Scaling(*(jnp.asarray(part)[modes] for part in self.within))


def fit_modes(x: Rows) -> Modes | None:
    """Merges k-means clusters that have no density valley between them. None for a single mode."""
    scaling = whole = fit_scaling(x)
    for _ in range(_RESCALINGS):
        # Stretch the columns that separate the modes, relative to the columns that are noise.
        z = scaling.encode(x)
        centroids = cluster(z, _CLUSTERS)
        spread = np.sqrt(np.mean((z - centroids[nearest_centroid(z, centroids)]) ** 2, axis=0))
        factor = np.clip(spread / max(spread.max(), 1e-6), 0.25, 1)
        scaling = Scaling(scaling.centre, scaling.scale * factor, scaling.knee / factor)
    centroids = cluster(z := scaling.encode(x), _CLUSTERS)
    members = nearest_centroid(z, centroids)
    parts = [z[members == n] for n in range(len(centroids))]
    connected = [
        [j < i and _connected(parts[i], parts[j], a, b) for j, b in enumerate(centroids)]
        for i, a in enumerate(centroids)
    ]
    groups = connected_components(np.array(connected), directed=False)[1]
    kept = np.bincount(groups[members])[groups] >= max(MIN_GROUP_SIZE, _MIN_MODE_FRACTION * len(x))
    names, mode_of_cluster = np.unique(groups[kept], return_inverse=True)
    if len(names) < 2:
        return None
    modes = mode_of_cluster[nearest_centroid(z, centroids[kept])]
    parts = [x[modes == n] for n in range(len(names))]
    spreads = np.stack([robust_spread(part) for part in parts])
    within = Scaling(
        np.stack([np.median(part, axis=0) for part in parts]),
        # A binary column may be constant within a mode, where the flow's samples still vary.
        np.where(spreads > 0, spreads, whole.scale),
        np.broadcast_to(whole.knee, spreads.shape),
    )
    return Modes(scaling, centroids[kept], mode_of_cluster.astype(np.int32), within)


def has_rare_mode(data: Float[np.ndarray, "count *shape"]) -> bool:
    """Whether the leading principal components have a mode too rare for knots at fixed levels."""
    rows = data[:: -(-data.size // _MAX_VALUES)].reshape(-1, data[0].size)
    components = rows @ leading_axes(rows, _COMPONENTS)
    if not (modes := fit_modes(components)):
        return False
    return bool(np.bincount(np.asarray(modes.assign(components))).min() < _RARE * len(rows))


def _connected(first: Rows, second: Rows, start: np.ndarray, end: np.ndarray) -> bool:
    """Whether two clusters, with centroids `start` and `end`, have no valley between them."""
    line = end - start
    along = (np.concatenate([first, second]) - start) @ line / (line @ line)
    at_start, between, at_end = (np.sum(np.abs(along - point) < 0.15) for point in (0, 0.5, 1))
    # A single outlier doesn't connect two clusters.
    return bool(between >= max(_VALLEY * min(at_start, at_end), 2))


def fit_transfers(
    source: tuple[Groups, Groups], target: tuple[Groups, Groups], classes: int, modes: int
) -> Float[np.ndarray, "classes modes modes"]:
    """Returns, for each class, the fraction of each mode's samples that moves to each mode.

    `source` and `target` are (class indices, mode indices). Classes whose mode weights match those
    of the whole data are pooled, and each other class is fitted alone.
    """
    have, want = (
        np.bincount(of_class * modes + of_mode, minlength=classes * modes).reshape(classes, modes)
        for of_class, of_mode in (source, target)
    )
    alone = np.array([_differ(counts, want.sum(axis=0)) for counts in want])
    pooled = _least_moves(have[~alone].sum(axis=0), want[~alone].sum(axis=0))
    return np.stack(
        [_least_moves(have[n], want[n]) if alone[n] else pooled for n in range(classes)]
    )


def _differ(first: Counts, second: Counts) -> bool:
    """Whether any mode's weight differs between two sets by more than its sampling error."""
    n, m = first.sum(), second.sum()
    if not (n and m):
        return False
    both = (first + second) / (n + m)
    error = np.sqrt(both * (1 - both) * (1 / n + 1 / m))
    # The last term keeps one example of a rare mode from counting.
    return bool(np.any(np.abs(first / n - second / m) > 3 * error + 1 / min(n, m)))


def _least_moves(source: Counts, target: Counts) -> Float[np.ndarray, "modes modes"]:
    """Returns the transition matrix that gives the target's weights and moves the least mass."""
    if not _differ(source, target):
        return np.eye(len(source), dtype=np.float32)
    have, want = source / source.sum(), target / target.sum()
    surplus, deficit = np.maximum(have - want, 0), np.maximum(want - have, 0)
    moved = np.outer(surplus / np.maximum(have, 1e-12), deficit / deficit.sum())
    return (moved + np.diag(1 - moved.sum(axis=1))).astype(np.float32)


def transfer(
    fractions: Float[Array | np.ndarray, "classes modes modes"],
    classes: Int[Array | np.ndarray, " batch"],
    modes: Int[Array, " batch"],
    z: Float[Array, "batch size"],
) -> Int[Array, " batch"]:
    """Returns each sample's new mode. `z` is the sample, standardised within its current mode.

    The choice depends on which thin band of Σz a sample is in. That acts as a uniform random
    number, so the samples that leave a mode have the same distribution as those that stay.
    """
    uniform = (_BANDS * z.sum(axis=1, keepdims=True)) % 1
    chosen = jnp.sum(uniform >= jnp.cumsum(fractions, axis=-1)[classes, modes, :-1], axis=1)
    return jnp.where(jnp.abs(z).max(axis=1) < _MAX_MOVED_DISTANCE, chosen, modes)
