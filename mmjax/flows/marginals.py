"""Where noise goes under a flow, and where data comes from."""

from jaxtyping import ArrayLike, Float, PyTree

from mmjax.fields import Batch, BatchLike, Field, as_state, bind
from mmjax.flows.conditions import batch_conditions
from mmjax.flows.flow import as_flow
from mmjax.solvers.integrate import Trajectory, solve, time_grid, trajectory
from mmjax.solvers.interface import Solver


def forward_marginals(
    velocity: Field,
    x0: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str | Solver = "rk4",
    cond: PyTree | None = None,
) -> Trajectory:
    """Pushes noise through the flow, and returns it at every time of the grid.

    Args:
        velocity: The flow, `velocity(t, x)`.
        x0: [batch, *shape], the points to start from.
        steps: The number of uniform steps from t = 0 to t = 1.
        times: Any increasing grid, in place of `steps`.
        solver: A solver, or its name.
        cond: A batched pytree, which the flow gets as a third argument.

    Returns:
        [times, batch, *shape]. Entry n is at the grid's time n, so the first is `x0`.

    Example:
        >>> mmjax.forward_marginals(velocity, x0, steps=4).shape
        (5, 64, 2)
    """
    x0 = as_state(x0)
    return trajectory(_bound(velocity, cond, x0), x0, time_grid(steps, times), solver)


def backward_marginals(
    velocity: Field,
    data: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str | Solver = "rk4",
    cond: PyTree | None = None,
) -> Trajectory:
    """Pulls data back through the flow, and returns it at every time of the grid.

    Args:
        velocity: The flow, `velocity(t, x)`.
        data: [batch, *shape], real examples. A `Flow` with latents encodes them first.
        steps: The number of uniform steps from t = 0 to t = 1.
        times: Any increasing grid, in place of `steps`.
        solver: A solver, or its name.
        cond: A batched pytree, which the flow gets as a third argument.

    Returns:
        [times, batch, *shape]. Entry n is at the grid's time n, so the last is the data.

    Example:
        >>> mmjax.backward_marginals(velocity, data[:64], steps=4).shape
        (5, 64, 2)
    """
    x1 = as_state(as_flow(velocity).encode(data))
    return trajectory(_bound(velocity, cond, x1), x1, time_grid(steps, times)[::-1], solver)[::-1]


def invert(
    velocity: Field,
    x1: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str | Solver = "rk4",
    cond: PyTree | None = None,
) -> Batch:
    """Solves the flow backwards, from examples to the noise that gives them.

    Args:
        velocity: The flow, `velocity(t, x)`.
        x1: [batch, *shape], the examples. A `Flow` with latents encodes them first.
        steps: The number of uniform steps from t = 0 to t = 1.
        times: Any increasing grid, in place of `steps`.
        solver: A solver, or its name.
        cond: A batched pytree, which the flow gets as a third argument.

    Returns:
        [batch, *shape], at the grid's first time.

    Example:
        >>> noise = mmjax.invert(velocity, data[:64], steps=20)
        >>> bool(jnp.allclose(mmjax.sample(velocity, noise, steps=20), data[:64], atol=1e-3))
        True
    """
    x1 = as_state(as_flow(velocity).encode(x1))
    return solve(_bound(velocity, cond, x1), x1, time_grid(steps, times)[::-1], solver)


def _bound(velocity: Field, cond: PyTree | None, x: Batch) -> Field:
    like = as_flow(velocity).conditions
    return bind(velocity, None if cond is None else batch_conditions(cond, len(x), like))
