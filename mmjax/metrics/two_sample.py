"""Two-sample statistics: the classifier two-sample test (C2ST), and W1 for each column."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float
from threadpoolctl import threadpool_limits

from mmjax.metrics.components import Rows

_QUANTILES, _FOLDS = 200, 4
# Fractions of the rows: the most distinct values of a discrete column, and the rows at a spike.
_DISCRETE, _SPIKE = 0.05, 0.02
# In units of a column's spread.
_BLUR = 0.2


def fit_discriminator(real: Rows, samples: Rows) -> Callable[[Rows], Bool[np.ndarray, " count"]]:
    """Fits boosted trees that predict whether a row is real, and returns their predictor.

    Their accuracy on held-out rows is the C2ST (Lopez-Paz and Oquab, 2017), which is 0.5 for equal
    distributions.
    """
    # Imported here because the import takes a second, and sampling doesn't need it.
    from sklearn.ensemble import HistGradientBoostingClassifier

    count = min(len(real), len(samples))
    trees = HistGradientBoostingClassifier(
        max_iter=40,
        learning_rate=0.2,
        min_samples_leaf=int(np.clip(count // 10, 2, 20)),
        early_stopping=False,
        random_state=0,
    )
    # The fit's threads wait for each other at every split, which takes minutes on a busy machine.
    with threadpool_limits(1):
        trees.fit(np.vstack([real[:count], samples[:count]]), np.repeat([True, False], count))
    return threadpool_limits.wrap(1)(trees.predict)


def c2st(real: Rows, samples: Rows) -> float:
    """Returns the trees' cross-validated accuracy on two sets of equal size. Cells may be NaN."""
    folds, right = np.arange(len(real)) % min(_FOLDS, len(real)), 0
    for fold in np.unique(folds):
        is_real = fit_discriminator(real[folds != fold], samples[folds != fold])
        right += is_real(real[folds == fold]).sum() + (~is_real(samples[folds == fold])).sum()
    return float(right / (2 * len(real)))


def fit_blurring(real: Rows) -> Callable[[Rows], Rows]:
    """Returns a map that hides whether a value exactly equals one that the real rows repeat.

    Otherwise the trees would detect any flow's samples from one binary column, and ignore the rest.
    A column with few distinct values is rounded to those values. A column with a spike, as at zero,
    gets added noise.
    """
    uniques = [np.unique(column, return_counts=True) for column in real.T]

    def blur(rows: Rows) -> Rows:
        rows, random = rows.copy(), np.random.RandomState(len(rows))
        for column, (values, counts) in zip(rows.T, uniques, strict=True):
            if len(values) <= _DISCRETE * len(real):
                column[:] = values[np.searchsorted((values[1:] + values[:-1]) / 2, column)]
            elif counts.max() > max(_SPIKE * len(real), 2):
                column += _BLUR * random.randn(len(rows))
        return rows

    return blur


def quantiles(rows: Rows) -> Float[np.ndarray, "levels columns"]:
    """Returns each column's quantiles. Their mean absolute difference between two sets is W1."""
    ranks = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES * len(rows)).astype(int)
    return np.sort(rows.T)[:, ranks].T


def wasserstein_noise(values: Float[np.ndarray, "levels columns"]) -> Float[np.ndarray, " columns"]:
    """Returns J = ∫ √(F · (1 - F)) dx for each column's CDF F, given its quantiles.

    Two sets of n and m points from F have a W1 distance of about J · √(1/n + 1/m).
    """
    levels = np.arange(1, len(values)) / len(values)
    return np.sqrt(levels * (1 - levels)) @ np.diff(values, axis=0)
