"""Non-uniform time grids, fitted so that few steps give the samples of many."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.optimize import least_squares

Vector = Float[np.ndarray, " size"]

_TRIES = 5
_LARGEST_COEFFICIENT = 2.5


def polynomial_grid(steps: int, coefficients: Vector) -> Vector:
    """Returns times with step sizes proportional to exp(a·u + b·u² + ...), for u in [-1, 1]."""
    u = np.linspace(-1, 1, steps)
    times = np.cumsum(np.exp(np.polynomial.polynomial.polyval(u, [0, *coefficients])))
    return np.append(0, times / times[-1])


def fit_grid(errors: Callable[[Vector], Vector], steps: int) -> Vector:
    """Returns the grid of up to two coefficients that minimises the squares of `errors(grid)`.

    It takes finite differences. The times are traced, so those need no new compilation.
    """
    uniform = np.zeros(min(steps - 1, 2))
    if not len(uniform):
        return polynomial_grid(steps, uniform)
    # Offset by 1, since SciPy's differences are proportional to the values.
    found = least_squares(
        lambda offset: errors(polynomial_grid(steps, offset - 1)),
        uniform + 1,
        bounds=(1 - _LARGEST_COEFFICIENT, 1 + _LARGEST_COEFFICIENT),
        diff_step=0.02,
        ftol=0.02,
        max_nfev=_TRIES,
    )
    return polynomial_grid(steps, found.x - 1)
