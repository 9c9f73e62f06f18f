"""Uneven time grids, fitted so that few steps land where many would."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

_TRIES = 5
# Of the logarithm of a step's length, from the middle of the grid to its ends.
_STEEPEST = 2.5


def polynomial_grid(steps: int, bends: Float[np.ndarray, " bends"]) -> Float[np.ndarray, " times"]:
    """The logarithms of its steps' lengths are a polynomial with these coefficients."""
    places = np.linspace(-1, 1, steps)
    times = np.cumsum(np.exp(np.polynomial.polynomial.polyval(places, [0, *bends])))
    return np.append(0, times / times[-1])


def fit_grid(
    miss: Callable[[Float[np.ndarray, " times"]], Float[np.ndarray, " errors"]], steps: int
) -> Float[np.ndarray, " times"]:
    """Returns the grid of two bends or fewer that minimises the squares of `miss(grid)`.

    Differences stand in for derivatives: the times are traced, so they need no new compilation.
    """
    even = np.zeros(min(steps - 1, 2))
    if not len(even):
        return polynomial_grid(steps, even)
    # Counted from 1, since SciPy's differences are in proportion to the values.
    found = least_squares(
        lambda bends: miss(polynomial_grid(steps, bends - 1)),
        even + 1,
        bounds=(1 - _STEEPEST, 1 + _STEEPEST),
        diff_step=0.02,
        ftol=0.02,
        max_nfev=_TRIES,
    )
    return polynomial_grid(steps, found.x - 1)
