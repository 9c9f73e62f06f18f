"""Where noise goes under a flow, and where data comes from."""

from jaxtyping import ArrayLike, Float, PyTree

from mmjax.fields import Batch, BatchLike, Field, as_state, bind
from mmjax.flows.integrate import Trajectory, advance, time_grid, trajectory


def forward_marginals(
    velocity: Field,
    x0: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str = "rk4",
    cond: PyTree | None = None,
) -> Trajectory:
    """Pushes `x0` through the flow. Entry n is at the grid's nth time, so the first is `x0`."""
    return trajectory(bind(velocity, cond), as_state(x0), time_grid(steps, times), solver)


def backward_marginals(
    velocity: Field,
    data: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str = "rk4",
    cond: PyTree | None = None,
) -> Trajectory:
    """Pulls `data` back through the flow. Entry n is at the grid's nth time: the last is `data`."""
    backwards = time_grid(steps, times)[::-1]
    return trajectory(bind(velocity, cond), as_state(data), backwards, solver)[::-1]


def invert(
    velocity: Field,
    x1: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str = "rk4",
    cond: PyTree | None = None,
) -> Batch:
    """Returns the points at the grid's first time that the flow takes to `x1`."""
    return advance(bind(velocity, cond), as_state(x1), time_grid(steps, times)[::-1], solver)
