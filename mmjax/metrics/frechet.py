"""The Fréchet distance between Gaussians fitted to two sets of features."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.linalg.lapack import dpstrf

from mmjax.errors import UserError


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
