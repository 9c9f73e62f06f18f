"""Distances between two sets of features: Fréchet, kernel (KID) and sliced Wasserstein.

`summarise` reduces a set of any size to the statistics that `distances` needs, in bounded memory.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import dpstrf

from mmjax.errors import UserError
from mmjax.metrics.neighbours import precision_and_recall

_BLOCK = 512
MAX_KEPT = 10_000


class Gaussian(NamedTuple):
    """A mean, and a covariance kept as `factor.T @ factor`.

    The factor needs no matrix square root, and stays small with fewer samples than features.
    """

    mean: Float[np.ndarray, " features"]
    factor: Float[np.ndarray, "rank features"]


def fit_gaussian(batches: Iterable[Float[np.ndarray, "batch features"]]) -> Gaussian:
    """Returns the mean and unbiased covariance of all rows, in O(features²) memory."""
    count, mean, scatter = 0, np.zeros(()), np.zeros(())
    blocks: list[np.ndarray] = []
    for batch in batches:
        if sum(map(len, blocks)) > 2 * mean.size:
            scatter, blocks = scatter + _scatter(blocks), []
        batch_mean, total = batch.mean(axis=0, dtype=np.float64), count + len(batch)
        # One more row accounts for the gap between this batch's mean and the mean so far.
        gap = np.sqrt(count * len(batch) / total) * (batch_mean - mean)
        blocks += [batch - batch_mean, gap[None]]
        count, mean = total, mean + (batch_mean - mean) * len(batch) / total
    if count < 2:
        raise UserError(f"A Fréchet distance needs at least 2 examples in each set, not {count}.")
    few = not scatter.ndim and sum(map(len, blocks)) <= len(mean)
    factor = np.concatenate(blocks) if few else _factor(scatter + _scatter(blocks))
    return Gaussian(mean, factor / np.sqrt(count - 1))


def frechet_distance(a: Gaussian, b: Gaussian) -> float:
    """|μa - μb|² + tr(Σa + Σb - 2·(Σa·Σb)^½): the squared W2 distance, as in FID."""
    overlap = np.linalg.norm(a.factor @ b.factor.T, ord="nuc")
    spread = np.sum(a.factor**2) + np.sum(b.factor**2) - 2 * overlap
    return float(np.sum((a.mean - b.mean) ** 2) + max(spread, 0))


def _scatter(blocks: list[np.ndarray]) -> Float[np.ndarray, "features features"]:
    rows = np.concatenate(blocks)
    return rows.T @ rows


def _factor(scatter: Float[np.ndarray, "features features"]) -> Float[np.ndarray, "rank features"]:
    """Returns the Cholesky factor, with the pivoting that a singular covariance needs."""
    factor, order, rank, _ = dpstrf(scatter.T, overwrite_a=True)
    return np.triu(factor[: max(rank, 1)]).take(np.argsort(order), axis=1)


def kernel_distance(
    x: Float[np.ndarray, "n features"], y: Float[np.ndarray, "m features"]
) -> tuple[float, float]:
    """KID (Bińkowski et al., 2018): the squared MMD under the kernel (x·y / d + 1)³.

    Returns the unbiased estimate from all pairs, and its standard error.
    The error comes from the first-order jackknife. It is up to √2 too large if the sets are alike.
    """
    x, y = x.astype(float), y.astype(float)
    x_to_y, y_to_x = _kernel_sums(x, y)
    terms = [_mean_to_others(x) - x_to_y / len(y), _mean_to_others(y) - y_to_x / len(x)]
    variance = sum(4 * term.var(ddof=1) / len(term) for term in terms)
    return float(sum(term.mean() for term in terms)), float(np.sqrt(variance))


def _mean_to_others(x: Float[np.ndarray, "n features"]) -> Float[np.ndarray, " n"]:
    to_itself = (np.mean(x**2, axis=1) + 1) ** 3
    return (_kernel_sums(x, x)[0] - to_itself) / (len(x) - 1)


def _kernel_sums(
    x: Float[np.ndarray, "n features"], y: Float[np.ndarray, "m features"]
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " m"]]:
    """Returns the kernel matrix's row and column sums, computed block by block."""
    rows, columns = np.zeros(len(x)), np.zeros(len(y))
    for i in range(0, len(x), _BLOCK):
        scaled = x[i : i + _BLOCK] / x.shape[1]
        for j in range(0, len(y), _BLOCK):
            block = scaled @ y[j : j + _BLOCK].T
            block += 1
            block *= block * block
            rows[i : i + _BLOCK] += block.sum(axis=1)
            columns[j : j + _BLOCK] += block.sum(axis=0)
    return rows, columns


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


class Statistics(NamedTuple):
    """The Gaussian fitted to all rows, and a fixed random subset of the rows in random order."""

    gaussian: Gaussian
    kept: Float[np.ndarray, "kept features"]


def summarise(batches: Iterable[Float[np.ndarray, "batch features"]], count: int) -> Statistics:
    """Returns the statistics of `count` rows, in one pass."""
    positions = np.random.RandomState(2).permutation(count)
    kept = np.empty(0)

    def keeping() -> Iterator[Float[np.ndarray, "batch features"]]:
        nonlocal kept
        start = 0
        for batch in batches:
            if not start:
                kept = np.empty((min(count, MAX_KEPT), batch.shape[1]), batch.dtype)
            where = positions[start : start + len(batch)]
            kept[where[where < MAX_KEPT]] = batch[where < MAX_KEPT]
            start += len(batch)
            yield batch

    gaussian = fit_gaussian(keeping())
    return Statistics(gaussian, kept)


def distances(samples: Statistics, reference: Statistics) -> dict[str, float]:
    x, y = samples.kept, reference.kept
    fewer, directions = min(len(x), len(y)), random_directions(x.shape[1])
    # A ball's radius depends on the set's size, so both sets are cut to the same size.
    precision, recall = precision_and_recall(x[:fewer], y[:fewer])
    # With more rows than this, nearly all of KID's error comes from the smaller set.
    kid, kid_se = kernel_distance(x[: 4 * fewer], y[: 4 * fewer])
    return {
        "fd": frechet_distance(samples.gaussian, reference.gaussian),
        "kid": kid,
        "kid_se": kid_se,
        "precision": precision,
        "recall": recall,
        "swd": sliced_wasserstein(*(sorted_projections(rows, directions) for rows in (x, y))),
    }
