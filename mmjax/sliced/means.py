"""Conditional means given a class, a mode or continuous values, robust to sampling noise."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mmjax.metrics.components import Rows
from mmjax.metrics.scaling import robust_spread
from mmjax.sliced.conditions import Encoded, Matrix, product

Groups = Int[np.ndarray, " count"]

_MAX_RELUS = 32
_EXAMPLES_PER_RELU = 100
# A smaller class gets no mean of its own, since that mean would be mostly sampling noise.
MIN_GROUP_SIZE = 16
_REFITS = 4
# A regression must explain this many times the variance that it would explain by chance.
_ABOVE_CHANCE = 3


class Centre(NamedTuple):
    """E[x | class, v] ≈ by_class[class] + [v, relu(v · directions - corners)] · weights.

    A transport acts on x minus this mean, so a column that depends closely on a condition still
    does afterwards.
    """

    by_class: Float[Array | np.ndarray, "classes size"]
    directions: Float[Array | np.ndarray, "values relus"]
    corners: Float[Array | np.ndarray, " relus"]
    weights: Float[Array | np.ndarray, "features size"]

    def __call__(self, given: Encoded) -> Float[Array, "batch size"]:
        regression = product(_features(given.values, self.directions, self.corners), self.weights)
        return jnp.asarray(self.by_class)[given.classes] + regression


def _features(
    values: Matrix, directions: Matrix, corners: Float[Array | np.ndarray, " relus"]
) -> Array:
    return jnp.hstack([values, jax.nn.relu(product(values, directions) - corners)])


def fit_centre(x: Rows, given: Encoded, classes: int) -> Centre:
    """Fits the conditional mean, and selects a model for each column.

    The models are zero, a linear regression, and a regression with random ReLU features too. A
    column takes a larger model only if that model fits clearly better.
    """
    groups, values, random = np.asarray(given.classes), given.values, np.random.RandomState(0)
    relus = min(_MAX_RELUS, len(x) // _EXAMPLES_PER_RELU) if values.shape[1] else 0
    directions = random.randn(values.shape[1], relus).astype(np.float32)
    along = np.asarray(values) @ directions
    corners = (along.mean(axis=0) + along.std(axis=0) * random.randn(relus)).astype(np.float32)
    features = np.asarray(_features(values, directions, corners), float)

    by_class, weights = (np.zeros((n, x.shape[1]), np.float32) for n in (classes, len(features.T)))
    residuals, parameters = x - np.median(x, axis=0), 0
    intercepts = min(classes, len(x) // MIN_GROUP_SIZE)
    for used in dict.fromkeys([values.shape[1], features.shape[1]]):
        means, slopes = _regress(x, groups, classes, features[:, :used])
        candidate = x - means[groups] - features[:, :used] @ slopes
        # k more parameters explain a fraction k / n of a column's variance by chance.
        chance = (intercepts + used - parameters) / len(x)
        after, before = (_clipped(each).var(axis=0) for each in (candidate, residuals))
        better = after < (1 - _ABOVE_CHANCE * chance) * before
        by_class[:, better], weights[:used, better] = means[:, better], slopes[:, better]
        residuals, parameters = np.where(better, candidate, residuals), intercepts + used
    return Centre(by_class, directions, corners, weights)


def _regress(x: Rows, groups: Groups, classes: int, features: Rows) -> tuple[Rows, Rows]:
    """Returns each class's intercept and the features' slopes, with outliers clipped."""
    features = features - (mean := features.mean(axis=0))
    large = np.bincount(groups, minlength=classes)[:, None] >= MIN_GROUP_SIZE
    ridge = np.linalg.inv(features.T @ features + 1e-4 * len(x) * np.eye(len(mean)))
    fitted, regression = np.median(x, axis=0), np.zeros(x.shape)
    for _ in range(_REFITS):
        target = fitted + _clipped(x - fitted)
        means = _group_means(target - regression, groups, classes)
        by_class = np.where(large, means, target.mean(axis=0))
        slopes = ridge @ (features.T @ (target - by_class[groups]))
        fitted = by_class[groups] + (regression := features @ slopes)
    return by_class - mean @ slopes, slopes


def _clipped(residuals: Rows) -> Rows:
    limit = 5 * robust_spread(residuals)
    return np.clip(residuals, -limit, limit)


def fit_shifts(
    source: tuple[Rows, Groups], target: tuple[Rows, Groups], groups: int
) -> Float[np.ndarray, "groups size"]:
    """Returns each group's target mean minus its source mean, less the median over the groups.

    A shift is shrunk towards 0 where sampling noise could explain it. `source` and `target` are
    (rows, group indices).
    """
    means, variances, enough = [], [], np.ones((groups, 1), bool)
    for rows, members in (source, target):
        counts = np.bincount(members, minlength=groups)[:, None]
        means.append(_group_means(rows, members, groups))
        squares = _group_means((rows - means[-1][members]) ** 2, members, groups)
        variances.append(squares / np.maximum(counts - 1, 1))
        enough &= counts >= MIN_GROUP_SIZE
    gaps = np.where(enough, means[1] - means[0], 0)
    gaps = enough * (gaps - np.median(gaps, axis=0))
    # With no true shift, this has mean 1 and standard deviation √(2 / degrees of freedom).
    strength = np.mean(gaps**2 / (variances[0] + variances[1] + 1e-12), axis=1, keepdims=True)
    noise = 1 + 4 * np.sqrt(2 / _degrees_of_freedom(target[0] - means[1][target[1]]))
    return (gaps * (strength > noise) * (1 - 1 / np.maximum(strength, 1))).astype(np.float32)


def balanced(source: Sequence[Groups], target: Sequence[Groups]) -> Int[np.ndarray, " count"]:
    """Returns indices that resample the source to the target's frequencies, in every grouping.

    A sliced flow can't change a point's group, so a surplus in one group would bias every step.
    """
    weights = np.ones(count := len(source[0]))
    for of_source, of_target in list(zip(source, target, strict=True)) * _REFITS:
        wanted = np.bincount(of_target, minlength=of_source.max() + 1)
        weights *= wanted[of_source] / np.maximum(np.bincount(of_source, weights)[of_source], 1e-30)
    # Systematic resampling, group by group.
    order = np.lexsort(tuple(source))
    ends = np.cumsum(weights[order])
    return np.sort(order[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])])


def _degrees_of_freedom(centred: Rows) -> float:
    """(tr R)² / tr(R²) for the correlation matrix R: the effective number of columns."""
    rows = centred[:500] / np.maximum(centred[:500].std(axis=0), 1e-12)
    products = (rows @ rows.T)[np.triu_indices(len(rows), 1)]
    return max(np.mean(np.sum(rows**2, axis=1)) ** 2 / max(np.mean(products**2), 1e-12), 1)


def _group_means(rows: Rows, members: Groups, groups: int) -> Float[np.ndarray, "groups size"]:
    sums = np.zeros((groups, rows.shape[1]))
    np.add.at(sums, members, rows)
    return sums / np.maximum(np.bincount(members, minlength=groups), 1)[:, None]
