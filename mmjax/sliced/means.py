"""Means given a class, a mode or continuous conditions, kept apart from sampling noise."""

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

_MOST_RELUS = 32
_EXAMPLES_A_RELU = 100
# A smaller class has no centre of its own, which would be mostly sampling noise.
SMALLEST_GROUP = 16
_REFITS = 4
# A regression must explain this many times what it would by chance.
_ABOVE_CHANCE = 3


class Centre(NamedTuple):
    """E[x | class, v] ≈ by_class[class] + [v, relu(v · directions - corners)] · weights.

    A transport works on x minus this, so a column that follows a condition closely keeps to it.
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
    """Each column takes the simplest regression that a larger one doesn't clearly beat.

    That is none, which gives 0, a linear one, or one with ReLU features too.
    """
    groups, values, random = np.asarray(given.classes), given.values, np.random.RandomState(0)
    relus = min(_MOST_RELUS, len(x) // _EXAMPLES_A_RELU) if values.shape[1] else 0
    directions = random.randn(values.shape[1], relus).astype(np.float32)
    along = np.asarray(values) @ directions
    corners = (along.mean(axis=0) + along.std(axis=0) * random.randn(relus)).astype(np.float32)
    features = np.asarray(_features(values, directions, corners), float)

    by_class, weights = (np.zeros((n, x.shape[1]), np.float32) for n in (classes, len(features.T)))
    residuals, parameters = x - np.median(x, axis=0), 0
    intercepts = min(classes, len(x) // SMALLEST_GROUP)
    for used in dict.fromkeys([values.shape[1], features.shape[1]]):
        means, slopes = _regress(x, groups, classes, features[:, :used])
        smaller = x - means[groups] - features[:, :used] @ slopes
        # k more parameters explain k / n of any column by chance.
        chance = (intercepts + used - parameters) / len(x)
        after, before = (_clipped(each).var(axis=0) for each in (smaller, residuals))
        better = after < (1 - _ABOVE_CHANCE * chance) * before
        by_class[:, better], weights[:used, better] = means[:, better], slopes[:, better]
        residuals, parameters = np.where(better, smaller, residuals), intercepts + used
    return Centre(by_class, directions, corners, weights)


def _regress(x: Rows, groups: Groups, classes: int, features: Rows) -> tuple[Rows, Rows]:
    """Returns each class's intercept and the features' slopes, with outliers clipped."""
    features = features - (mean := features.mean(axis=0))
    large = np.bincount(groups, minlength=classes)[:, None] >= SMALLEST_GROUP
    ridge = np.linalg.inv(features.T @ features + 1e-4 * len(x) * np.eye(len(mean)))
    fitted, regression = np.median(x, axis=0), np.zeros(x.shape)
    for _ in range(_REFITS):
        target = fitted + _clipped(x - fitted)
        means = group_means(target - regression, groups, classes)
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
    """Returns each group's difference in means beyond the median one, shrunk where it is noise."""
    means, variances, enough = [], [], np.ones((groups, 1), bool)
    for rows, members in (source, target):
        counts = np.bincount(members, minlength=groups)[:, None]
        means.append(group_means(rows, members, groups))
        squares = group_means((rows - means[-1][members]) ** 2, members, groups)
        variances.append(squares / np.maximum(counts - 1, 1))
        enough &= counts >= SMALLEST_GROUP
    gaps = np.where(enough, means[1] - means[0], 0)
    gaps = enough * (gaps - np.median(gaps, axis=0))
    # Without a true gap, this has a mean of 1 and a deviation of √(2 / degrees of freedom).
    strength = np.mean(gaps**2 / (variances[0] + variances[1] + 1e-12), axis=1, keepdims=True)
    noise = 1 + 4 * np.sqrt(2 / _degrees_of_freedom(target[0] - means[1][target[1]]))
    return (gaps * (strength > noise) * (1 - 1 / np.maximum(strength, 1))).astype(np.float32)


def balanced(source: Sequence[Groups], target: Sequence[Groups]) -> Int[np.ndarray, " count"]:
    """Resamples the source, to give its groups the target's frequencies in each way of grouping.

    A sliced flow can't change a point's group, so it would push any surplus on at every step.
    """
    weights = np.ones(count := len(source[0]))
    for ours, theirs in list(zip(source, target, strict=True)) * _REFITS:
        wanted = np.bincount(theirs, minlength=ours.max() + 1)
        weights *= wanted[ours] / np.maximum(np.bincount(ours, weights)[ours], 1e-30)
    # Systematic resampling, group by group.
    order = np.lexsort(tuple(source))
    ends = np.cumsum(weights[order])
    return np.sort(order[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])])


def _degrees_of_freedom(centred: Rows) -> float:
    """(tr R)² / tr(R²) of the correlation matrix R: the number of columns, if none correlate."""
    rows = centred[:500] / np.maximum(centred[:500].std(axis=0), 1e-12)
    products = (rows @ rows.T)[np.triu_indices(len(rows), 1)]
    return max(np.mean(np.sum(rows**2, axis=1)) ** 2 / max(np.mean(products**2), 1e-12), 1)


def group_means(rows: Rows, members: Groups, groups: int) -> Float[np.ndarray, "groups size"]:
    sums = np.zeros((groups, rows.shape[1]))
    np.add.at(sums, members, rows)
    return sums / np.maximum(np.bincount(members, minlength=groups), 1)[:, None]
