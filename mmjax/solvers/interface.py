"""What a solver is."""

from typing import Protocol

import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mmjax.fields import Batch, Field

type Grid = Float[Array | np.ndarray, " times"]


class Solver(Protocol):
    """A numerical method for dx/dt = velocity(t, x).

    Write it as a pytree, such as a `NamedTuple` or an Equinox module. Its arrays, such as fitted
    coefficients, can then change without a new compilation, and have gradients.

    Attributes:
        nfe_per_step: How often a step evaluates the velocity, or None for an adaptive solver.

    Example:
        >>> class Euler(NamedTuple):
        ...     nfe_per_step: int = 1
        ...
        ...     def init(self, x):
        ...         return None
        ...
        ...     def step(self, velocity, n, grid, x, state):
        ...         return x + (grid[n + 1] - grid[n]) * velocity(grid[n], x), None
        >>> mmjax.sample(velocity, x0, steps=4, solver=Euler()).shape
        (64, 2)
    """

    @property
    def nfe_per_step(self) -> int | None: ...

    def init(self, x: Batch) -> PyTree:
        """Returns the state before the first step, such as an empty history, or None."""

    def step(
        self, velocity: Field, n: Int[Array, ""], grid: Grid, x: Batch, state: PyTree
    ) -> tuple[Batch, PyTree]:
        """Moves `x` from `grid[n]` to `grid[n + 1]`, and returns it with the new state.

        `n` and `grid` are traced. The grid decreases in an inversion, and may be padded with
        copies of its last time. The state keeps its structure, shapes and dtypes.
        """
