"""The sliced 2-Wasserstein distance, which sees more of a distribution than two moments."""

import numpy as np
from jaxtyping import Float


def random_directions(features: int, count: int = 256) -> Float[np.ndarray, "count features"]:
    """Returns unit directions that are the same in every run, so that results are comparable."""
    directions = np.random.RandomState(0).standard_normal((count, features))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


def sorted_projections(
    rows: Float[np.ndarray, "samples features"], directions: Float[np.ndarray, "count features"]
) -> Float[np.ndarray, "count samples"]:
    return np.sort(directions @ rows.T)


def sliced_wasserstein(a: Float[np.ndarray, "count n"], b: Float[np.ndarray, "count m"]) -> float:
    """The root mean squared 1-D W2 distance between sorted projections, exact for any n and m."""
    n, m = a.shape[1], b.shape[1]
    # Both quantile functions are constant between these levels, in units of 1 / (n·m).
    levels = np.union1d(np.arange(n) * m, np.arange(m) * n)
    weights = np.diff(levels, append=n * m) / (n * m)
    return float(np.sqrt(np.mean((a[:, levels // m] - b[:, levels // n]) ** 2 @ weights)))
