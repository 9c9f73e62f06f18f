"""Nearest-neighbour metrics: precision and recall, and the check for copied training examples."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

_BALL_NEIGHBOUR = 3
_BLOCK = 512
# A sample is a copy if its nearest distance over its second is below this (Yoon et al., 2023).
COPY_RATIO = 1 / 3


def precision_and_recall(
    samples: Float[np.ndarray, "n features"], reference: Float[np.ndarray, "m features"]
) -> tuple[float, float]:
    """The fraction of each set that is in the other set's balls (Kynkäänniemi et al., 2019).

    A point's ball reaches to its third nearest neighbour in its own set.
    """
    # Centred, because |x|² + |y|² - 2x·y loses precision when the points are far from 0.
    centre = reference.mean(axis=0, dtype=float)
    x, y = samples - centre, reference - centre
    x_balls, y_balls = _squared_radii(x), _squared_radii(y)
    precise, recalled = np.zeros(len(x), bool), np.zeros(len(y), bool)
    y_norms = np.sum(y**2, axis=1)
    for start in range(0, len(x), _BLOCK):
        block = slice(start, start + _BLOCK)
        squares = np.sum(x[block] ** 2, axis=1)[:, None] + y_norms - 2 * x[block] @ y.T
        precise[block] = (squares <= y_balls).any(axis=1)
        recalled |= (squares <= x_balls[block, None]).any(axis=0)
    return float(precise.mean()), float(recalled.mean())


def _squared_radii(x: Float[np.ndarray, "n features"]) -> Float[np.ndarray, " n"]:
    search = _search(x, min(_BALL_NEIGHBOUR, len(x) - 1))
    # The slack keeps a point inside a ball of its own duplicates, despite rounding.
    return search.kneighbors()[0][:, -1] ** 2 + 1e-12 * np.sum(x**2, axis=1)


class Nearest(NamedTuple):
    """Each sample's nearest example, and its nearest distance divided by its second nearest."""

    rows: Int[np.ndarray, " samples"]
    ratio: Float[np.ndarray, " samples"]

    @property
    def copies(self) -> float:
        return float(np.mean(self.ratio < COPY_RATIO))


def nearest(
    samples: Float[np.ndarray, "samples features"],
    batches: Iterable[Float[np.ndarray, "batch features"]],
) -> Nearest:
    """Searches the examples batch by batch. Duplicates count once, or they would hide copies."""
    distances, indices = np.full((len(samples), 2), np.inf), np.zeros((len(samples), 2), int)
    first_seen: dict[int, int] = {}
    start = 0
    for batch in batches:
        numbered = enumerate(batch, start)
        new = np.array([n for n, r in numbered if first_seen.setdefault(hash(r.tobytes()), n) == n])
        if len(new):
            search = _search(batch[new - start], min(2, len(new)))
            found, where = search.kneighbors(samples)
            distances, indices = np.hstack([distances, found]), np.hstack([indices, new[where]])
            order = np.argsort(distances, axis=1)[:, :2]
            distances, indices = (np.take_along_axis(a, order, 1) for a in (distances, indices))
        start += len(batch)
    # With one distinct example there is no second distance, and only an exact copy counts.
    first, second = distances[:, 0], np.where(np.isinf(distances[:, 1]), *distances.T)
    return Nearest(indices[:, 0], first / np.maximum(second, 1e-30))


def _search(points: Float[np.ndarray, "n features"], neighbours: int) -> Any:
    # Imported here because the import takes a second, and sampling doesn't need it.
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=neighbours).fit(points)
