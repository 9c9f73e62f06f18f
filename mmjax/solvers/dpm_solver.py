"""DPM-Solver++(2M), by Lu et al. (2022), on the path x = t·data + (1 - t)·noise.

It extrapolates the predicted data, D = x + (1 - t)·v, in λ = log(t / (1 - t)). On this path its
first-order step is Euler's. λ is infinite at t = 0 and t = 1, so a step that would read λ there
is of first order, as diffusers' last step is.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from mmjax.fields import Batch, Field, Scalar, Time
from mmjax.solvers.interface import Grid


class History(NamedTuple):
    """The predicted data at the start of the previous step, and its time, or 0 if none."""

    data: Batch
    time: Time


class DPMSolver(eqx.Module):
    """x ← x + Δt·vₙ + Δt / (1 - tₙ) · Δλₙ / (2·Δλₙ₋₁) · (Dₙ - Dₙ₋₁)."""

    nfe_per_step: ClassVar[int] = 1

    def init(self, x: Batch) -> History:
        return History(jnp.zeros_like(x), jnp.zeros((), x.dtype))

    def step(
        self, velocity: Field, n: Array, grid: Grid, x: Batch, state: History
    ) -> tuple[Batch, History]:
        t, after = jnp.asarray(grid[n]), jnp.asarray(grid[n + 1])
        v = velocity(t, x)
        data = x + (1 - t) * v
        weight = data_weight(t, after) * step_ratio(state.time, t, after) / 2
        return x + (after - t) * v + weight * (data - state.data), History(data, t)


def is_inside(t: Time) -> Bool[Array, ""]:
    """Whether λ(t) is finite."""
    return (t > 0) & (t < 1)


def log_snr(t: Time) -> Scalar:
    """λ(t), or 0 where that is not finite."""
    t = jnp.where(is_inside(t), t, 0.5)
    return jnp.log(t) - jnp.log1p(-t)


def step_ratio(before: Time, t: Time, after: Time) -> Scalar:
    """(λ(after) - λ(t)) / (λ(t) - λ(before)), or 0 where any part of that is not finite."""
    previous = log_snr(t) - log_snr(before)
    finite = is_inside(before) & is_inside(t) & is_inside(after) & (previous != 0)
    return jnp.where(finite, (log_snr(after) - log_snr(t)) / jnp.where(finite, previous, 1), 0)


def data_weight(t: Time, after: Time) -> Scalar:
    """The weight of D in a first-order step, (after - t) / (1 - t), or 0 from t = 1."""
    return jnp.where(t < 1, (after - t) / jnp.where(t < 1, 1 - t, 1), 0)
