"""The two-step Adams-Bashforth method on any grid, and with fitted changes to its weights."""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mmjax.fields import Batch, Field, Time
from mmjax.solvers.interface import Grid


class History(NamedTuple):
    """The velocity at the start of the previous step, and that step's size, or 0 if none."""

    velocity: Batch
    size: Time


class AdamsBashforth(eqx.Module):
    """x ← x + hₙ · (vₙ + hₙ / (2 · hₙ₋₁) · (vₙ - vₙ₋₁)). The first step is Euler's."""

    nfe_per_step: ClassVar[int] = 1

    def init(self, x: Batch) -> History:
        return History(jnp.zeros_like(x), jnp.zeros((), x.dtype))

    def step(
        self, velocity: Field, n: Array, grid: Grid, x: Batch, state: History
    ) -> tuple[Batch, History]:
        now = History(velocity(grid[n], x), jnp.asarray(grid[n + 1] - grid[n]))
        first = state.size == 0
        weight = jnp.where(first, 0, now.size / (2 * jnp.where(first, 1, state.size)))
        return x + now.size * (now.velocity + weight * (now.velocity - state.velocity)), now


class FittedAdamsBashforth(eqx.Module):
    """Adds w·(its step - Euler's step) + hₙ·(a·D - b·ε) to each step of `AdamsBashforth`.

    D = x + (1 - t)·v is the predicted data, and ε = x - t·v the predicted noise.

    Attributes:
        weights: The row (w, a, b) for each step of one grid.
    """

    weights: Float[ArrayLike, "steps 3"]
    nfe_per_step: ClassVar[int] = 1

    def init(self, x: Batch) -> History:
        return AdamsBashforth().init(x)

    def step(
        self, velocity: Field, n: Array, grid: Grid, x: Batch, state: History
    ) -> tuple[Batch, History]:
        plain, now = AdamsBashforth().step(velocity, n, grid, x, state)
        (w, a, b), t, (v, h) = jnp.asarray(self.weights, x.dtype)[n], grid[n], now
        data, noise = x + (1 - t) * v, x - t * v
        return plain + w * (plain - x - h * v) + h * (a * data - b * noise), now
