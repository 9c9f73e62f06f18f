"""The least affine map that matches a mean, and the covariance along a few axes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float

from mmjax.fields import Batch
from mmjax.metrics.components import Rows
from mmjax.sliced.conditions import product

Square = Float[np.ndarray, "axes axes"]

# Of the mean variance. It keeps the map from stretching an axis that has hardly any.
_RIDGE = 1e-3


class Affine(NamedTuple):
    """Moves a flattened x by `shift + x @ axes @ moves`."""

    shift: Float[Array | np.ndarray, " size"]
    axes: Float[Array | np.ndarray, "size axes"]
    moves: Float[Array | np.ndarray, "axes size"]

    def __call__(self, x: Batch) -> Batch:
        along = product(x.reshape(len(x), -1), self.axes)
        return x + (self.shift + product(along, self.moves)).reshape(x.shape)

    def shrunk(self, variance: float) -> "Affine":
        """James-Stein shrinkage towards no move. `variance` is 1/n + 1/m, for the sets' sizes."""
        axes = self.axes.shape[1]
        noise, found = variance * axes * (axes + 1) / 4, float(np.square(self.moves).sum())
        factor = max(1 - noise / max(found, 1e-30), 0)
        return Affine(factor * self.shift, self.axes, factor * self.moves)


def fit_affine(x: Rows, y: Rows, axes: Float[np.ndarray, "size axes"]) -> Affine:
    """Optimal transport from the Gaussian of `x` to that of `y`, along orthonormal `axes`."""
    source, target = (np.atleast_2d(np.cov((rows @ axes).T)) for rows in (x, y))
    identity = np.eye(len(source))
    ridge = (_RIDGE * np.trace(target) / len(target) + 1e-30) * identity
    root, inverse = _power(source + ridge, 0.5), _power(source + ridge, -0.5)
    moves = (inverse @ _power(root @ (target + ridge) @ root, 0.5) @ inverse - identity) @ axes.T
    before, after = x.mean(axis=0, dtype=float), y.mean(axis=0, dtype=float)
    parts = after - before - before @ axes @ moves, axes, moves
    return Affine(*(np.asarray(part, np.float32) for part in parts))


def _power(matrix: Square, exponent: float) -> Square:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.abs(values) ** exponent @ vectors.T
