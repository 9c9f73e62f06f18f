"""The one stepper behind forward, backward and corrected solves."""

from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mmjax.errors import UserError
from mmjax.fields import Batch, Field, Time
from mmjax.flows.solvers import Adaptive, Memory, Multistep, get_solver

Grid: TypeAlias = Float[Array | np.ndarray, " times"]
Trajectory: TypeAlias = Float[Array, "times batch *shape"]
_Carried: TypeAlias = tuple[Batch, Memory | None]

# Runs of steps are padded to a multiple of this, so that one compiled scan serves them all.
_SCAN_LENGTH = 32


def time_grid(steps: int | None = None, times: Float[ArrayLike, " times"] | None = None) -> Grid:
    """Returns `steps + 1` even times from 0 to 1, or the given `times` once checked."""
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


def advance(velocity: Field, x: Batch, times: Grid, solver: str) -> Batch:
    """Moves `x` from `times[0]` to `times[-1]`. An adaptive solver picks its own times between."""
    steps = len(times) - 1
    if steps == 0:
        return x
    if isinstance(get_solver(solver), Adaptive):
        stops = np.array([0, steps])
    else:
        stops = np.minimum(np.arange(steps + 1 + -steps % _SCAN_LENGTH), steps)
    return _last_state(velocity, x, times[stops], solver)


@eqx.filter_jit
def trajectory(velocity: Field, x: Batch, times: Grid, solver: str) -> Trajectory:
    """Returns the state at each of `times`, which may run backwards. The first is `x`."""
    return jnp.concatenate([x[None], _scan(velocity, x, times, solver)[1]])


@eqx.filter_jit
def _last_state(velocity: Field, x: Batch, times: Grid, solver: str) -> Batch:
    return _scan(velocity, x, times, solver)[0]


def _scan(velocity: Field, x: Batch, times: Grid, solver: str) -> tuple[Batch, Trajectory]:
    method = get_solver(solver)

    def cross(x: Batch, memory: Memory | None, start: Time, end: Time) -> _Carried:
        if isinstance(method, Multistep):
            assert memory is not None
            return method(velocity, x, start, end, memory)
        return method(velocity, x, start, end), None

    # Rematerialised, so that a gradient keeps one state a step and no activations.
    @jax.checkpoint
    def step(carried: _Carried, interval: tuple[Time, Time]) -> tuple[_Carried, Batch]:
        start, end = interval
        moved = jax.lax.cond(start == end, lambda: carried, lambda: cross(*carried, start, end))
        return moved, moved[0]

    times = jnp.asarray(times, x.dtype)
    memory = (jnp.zeros_like(x), jnp.zeros((), x.dtype)) if isinstance(method, Multistep) else None
    (x, _), states = jax.lax.scan(step, (x, memory), (times[:-1], times[1:]))
    return x, states
