"""The loop over a solver's steps, behind forward, backward and corrected solves."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from mmjax.errors import UserError
from mmjax.fields import Batch, Field
from mmjax.solvers import get_solver
from mmjax.solvers.interface import Grid, Solver

type Trajectory = Float[Array, "times batch *shape"]
# A batch, and the solver's state.
type Position = tuple[Batch, PyTree]

# Grids are padded to a multiple of this many steps, so that one compiled scan serves them all.
_SCAN_LENGTH = 32


def time_grid(steps: int | None = None, times: Float[ArrayLike, " times"] | None = None) -> Grid:
    """Returns `steps + 1` uniform times from 0 to 1, or the given `times` once checked."""
    if (steps is None) == (times is None):
        raise UserError("Give exactly one of steps= and times=.")
    if times is None:
        if not isinstance(steps, int | np.integer) or steps < 1:
            raise UserError(f"steps must be a whole number of 1 or more, not {steps!r}.")
        return np.linspace(0, 1, steps + 1)
    traced = any(isinstance(time, jax.core.Tracer) for time in jax.tree.leaves(times))
    grid = jnp.asarray(times, float) if traced else np.asarray(times, float)
    if grid.ndim != 1 or len(grid) < 2 or not (traced or np.all(np.diff(grid) > 0)):
        raise UserError(f"times must be two or more increasing numbers, not {times}.")
    return grid


def solve(velocity: Field, x: Batch, grid: Grid, solver: str | Solver) -> Batch:
    """Moves `x` from `grid[0]` to `grid[-1]`."""
    position = x, get_solver(solver).init(x)
    return advance(velocity, position, grid, solver, 0, len(grid) - 1)[0]


def advance(
    velocity: Field, position: Position, grid: Grid, solver: str | Solver, start: int, stop: int
) -> Position:
    """Moves from `grid[start]` to `grid[stop]`. An adaptive solver picks its own times between."""
    if start == stop:
        return position
    method, steps = get_solver(solver), len(grid) - 1
    if method.nfe_per_step is None:
        return _last_position(velocity, position, grid[np.array([start, stop])], method, None)
    indices = np.arange(steps + 1 + -steps % _SCAN_LENGTH)
    taken = (start <= indices[:-1]) & (indices[:-1] < stop)
    return _last_position(velocity, position, grid[indices.clip(max=steps)], method, taken)


def trajectory(velocity: Field, x: Batch, grid: Grid, solver: str | Solver) -> Trajectory:
    """Returns the batch at each time of `grid`, which may decrease. The first is `x`."""
    return _trajectory(velocity, x, grid, get_solver(solver))


@eqx.filter_jit
def _trajectory(velocity: Field, x: Batch, grid: Grid, solver: Solver) -> Trajectory:
    return jnp.concatenate([x[None], _scan(velocity, (x, solver.init(x)), grid, solver, None)[1]])


@eqx.filter_jit
def _last_position(
    velocity: Field, position: Position, grid: Grid, solver: Solver, taken: Any
) -> Position:
    return _scan(velocity, position, grid, solver, taken)[0]


def _scan(
    velocity: Field, position: Position, grid: Grid, solver: Solver, taken: Any
) -> tuple[Position, Trajectory]:
    """Takes the steps that `taken` marks, or all if it is None."""
    grid = jnp.asarray(grid, position[0].dtype)

    # Rematerialised, so that a gradient keeps one state a step and no activations.
    @jax.checkpoint
    def step(position: Position, n: Int[Array, ""]) -> tuple[Position, Batch]:
        def move() -> Position:
            return solver.step(velocity, n, grid, *position)

        moved = move() if taken is None else jax.lax.cond(taken[n], move, lambda: position)
        return moved, moved[0]

    return jax.lax.scan(step, position, jnp.arange(len(grid) - 1))
