"""UniPC, by Zhao et al. (2023), with diffusers' defaults: order 2, predicted data and B₂(h).

Its predictor is DPM-Solver++(2M). Its corrector takes the previous step again, one order higher,
with the velocity at that step's end, which the next step needs anyway.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from mmjax.fields import Batch, Field, Scalar, Time
from mmjax.solvers.dpm_solver import data_weight, is_inside, log_snr, step_ratio
from mmjax.solvers.interface import Grid

# Below this step in λ the closed forms cancel in float32, and their series are used.
_SHORT_STEP = 0.05


class History(NamedTuple):
    """The predicted data and the times of the last two steps, newest first, and the steps taken."""

    data: tuple[Batch, Batch]
    times: Float[Array, " 2"]
    steps: Int[Array, ""]


class UniPC(eqx.Module):
    """One evaluation a step. The first and last steps' predictors are of first order."""

    nfe_per_step: ClassVar[int] = 1

    def init(self, x: Batch) -> History:
        zeros = jnp.zeros_like(x)
        return History((zeros, zeros), jnp.zeros(2, x.dtype), jnp.zeros((), jnp.int32))

    def step(
        self, velocity: Field, n: Array, grid: Grid, x: Batch, state: History
    ) -> tuple[Batch, History]:
        t, after = jnp.asarray(grid[n]), jnp.asarray(grid[n + 1])
        v = velocity(t, x)
        data = x + (1 - t) * v
        weight = data_weight(t, after)
        ratio = jnp.where(after == grid[-1], 0, step_ratio(state.times[0], t, after))
        predicted = x + (after - t) * v + weight * ratio / 2 * (data - state.data[0])
        history = History((data, state.data[0]), jnp.stack([t, state.times[0]]), state.steps + 1)
        # The corrector is added as a change, so that it keeps any correction between the steps.
        return predicted + (1 - weight) * _corrector_change(state, t, data), history


def _corrector_change(state: History, t: Time, data: Batch) -> Batch:
    """The corrected x at time t, less the predicted one."""
    (last, earlier), (before, earliest) = state.data, state.times
    ratio = step_ratio(earliest, before, t)
    first, second = _order_conditions(log_snr(t) - log_snr(before))
    # The solution of: old + new = first, and new - old / ratio = second.
    old = (first - second) * ratio / (1 + ratio)
    new = jnp.where((state.steps > 1) & is_inside(before) & is_inside(t), first - old, 0.5)
    change = (old - 0.5) * ratio * (last - earlier) + new * (data - last)
    return jnp.where(state.steps > 0, data_weight(before, t), 0) * change


def _order_conditions(h: Scalar) -> tuple[Scalar, Scalar]:
    """k! · z·φₖ₊₁(z) / (eᶻ - 1) at z = -h, for k = 1 and 2."""
    short = jnp.abs(h) < _SHORT_STEP
    z = jnp.where(short, 1, -h)
    remainder = jnp.expm1(z) / z - 1
    return (
        jnp.where(short, 1 / 2 + h / 12, remainder / jnp.expm1(z)),
        jnp.where(short, 1 / 3 + h / 12 + h**2 / 360, (2 * remainder / z - 1) / jnp.expm1(z)),
    )
