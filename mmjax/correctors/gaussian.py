"""A Gaussian model of the data, and the moments correctors that a fitted solver makes from it.

Its covariance is diagonal in the product of each axis's principal components. For a table that is
the full covariance. For images it is nearly a variance for each spatial frequency and colour, and
takes no more memory than one image.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, PyTree

from mmjax import moments
from mmjax.fields import Params
from mmjax.sliced.conditions import fit_conditions

type Coefficients = Float[np.ndarray, "*shape"]
type Rows = Float[np.ndarray, "count *shape"]

# A longer axis is left as it is, since its eigenvectors would take too long.
_LONGEST_AXIS = 2048
_VALUES_AT_ONCE = 2**22
# Of the largest variance. Below it there is only rounding.
_LEAST_VARIANCE = 1e-7
# The mean of fewer examples would show them.
_FEWEST_IN_CLASS = 32


class SeparableGaussian(NamedTuple):
    """N(mean + class_offsets[class], Σ).

    Attributes:
        basis: The principal components of each axis, as `moments.transform` takes them.
        mean: In that basis.
        variance: Σ's diagonal in that basis.
        labels: The classes, if any.
        class_offsets: [classes, *shape], not in that basis.
    """

    basis: dict[str, np.ndarray]
    mean: Coefficients
    variance: Coefficients
    labels: np.ndarray
    class_offsets: Rows | None

    @classmethod
    def fit(cls, x: Rows, cond: PyTree | None = None) -> "SeparableGaussian":
        """Of `cond`, it uses only the classes."""
        centre, conditions, offsets = x.mean(axis=0), fit_conditions(cond), None
        labels = np.asarray(conditions.labels)
        if len(labels):
            classes = np.asarray(conditions.encode(cond, len(x)).classes)
            groups = (x[classes == index] for index in range(len(labels)))
            means = [group.mean(axis=0) if _hides_examples(group) else centre for group in groups]
            offsets = np.stack(means) - centre
            x = x - offsets[classes]
        # From fewer rows than columns, principal components would span just those examples.
        longest = min(_LONGEST_AXIS, np.sqrt(x.size / 2))
        axes = (axis for axis in range(1, x.ndim) if 1 < x.shape[axis] <= longest)
        basis = {f"pca_{axis}": _principal_components(x, centre, axis) for axis in axes}
        (mean,), variance = moments.mean_and_variance(basis, x)
        # The mean's sampling noise would be one fixed pattern in every sample.
        explained = 2 * variance / len(x)
        mean *= 1 - explained / np.maximum(mean**2, explained + np.finfo(float).tiny)
        return cls(basis, mean, variance, labels, offsets)

    def start(self, t: float, noise_scale: float = 1.0, spread: float = 1.0) -> Params:
        """Returns the corrector from noise_scale·ε to t·μ + ((spread·t)²·Σ + (1 - t)²·I)^½·ε."""

        def gain(variance: Coefficients) -> Coefficients:
            return np.sqrt((spread * t) ** 2 * variance + (1 - t) ** 2) / noise_scale

        params = self._corrector(gain(self.variance), t * self.mean)
        if self.class_offsets is None:
            return params
        between = np.mean(moments.transform(self.basis, self.class_offsets) ** 2, axis=0)
        return params | {
            "labels": self.labels,
            "class_shifts": np.float32(t) * self.class_offsets,
            "gain_without_class": gain(self.variance + between).astype(np.float32),
        }

    def filter(self, log_gains: Float[np.ndarray, " bands"]) -> Params:
        """Returns the corrector that scales x - μ, by a gain that follows the data's variance.

        The logarithm of the gain is piecewise linear in that of the variance. The first of
        `log_gains` is for the weakest component, such as the finest detail of an image.
        """
        floor = _LEAST_VARIANCE * self.variance.max() + np.finfo(float).tiny
        level = np.log(np.maximum(self.variance, floor))
        knots = np.linspace(level.min(), level.max(), len(log_gains))
        gain = np.exp(np.interp(level, knots, log_gains))
        return self._corrector(gain, (1 - gain) * self.mean)

    def _corrector(self, gain: Coefficients, shift: Coefficients) -> Params:
        (shift,) = moments.transform(self.basis, shift[None], inverse=True)
        params = self.basis | {"gain": gain, "shift": shift}
        return {name: np.ascontiguousarray(array, np.float32) for name, array in params.items()}


def _hides_examples(group: Rows) -> bool:
    return len({example.tobytes() for example in group}) >= _FEWEST_IN_CLASS


def _principal_components(x: Rows, centre: np.ndarray, axis: int) -> Float[np.ndarray, "size size"]:
    """Returns the eigenvectors of the covariance along `axis`, as rows."""

    def scatters() -> Iterator[np.ndarray]:
        step = max(1, _VALUES_AT_ONCE // centre.size)
        for start in range(0, len(x), step):
            rows = (x[start : start + step] - centre).swapaxes(axis, -1).reshape(-1, x.shape[axis])
            yield (rows.T @ rows).astype(float)

    return np.linalg.eigh(sum(scatters(), np.zeros(())))[1].T
