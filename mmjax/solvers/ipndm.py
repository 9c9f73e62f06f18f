"""iPNDM, by Zhang and Chen (2023): DDIM steps with an Adams-Bashforth mean of the predicted noise.

The predicted noise is ε = x - t·v. The weights are those of a uniform grid, on any grid.
"""

from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from mmjax.fields import Batch, Field
from mmjax.solvers.interface import Grid

# Of the earlier predictions, newest first, after 0 to 3 steps. The current one has the rest of 1.
_WEIGHTS = np.array([[0, 0, 0], [-12, 0, 0], [-32, 10, 0], [-59, 37, -9]]) / 24


class History(NamedTuple):
    """The predicted noise of the last three steps, newest first, and how many of them exist."""

    noise: tuple[Batch, ...]
    known: Int[Array, ""]


class IPNDM(eqx.Module):
    """x ← x + Δt·vₙ - Δt / tₙ · Σₖ wₖ·(εₙ₋ₖ - εₙ). The first step is Euler's."""

    nfe_per_step: ClassVar[int] = 1

    def init(self, x: Batch) -> History:
        return History((jnp.zeros_like(x),) * 3, jnp.zeros((), jnp.int32))

    def step(
        self, velocity: Field, n: Array, grid: Grid, x: Batch, state: History
    ) -> tuple[Batch, History]:
        t, size = jnp.asarray(grid[n]), grid[n + 1] - grid[n]
        v = velocity(t, x)
        noise = x - t * v
        weights = jnp.asarray(_WEIGHTS, x.dtype)[state.known]
        change = sum(w * (past - noise) for w, past in zip(weights, state.noise, strict=True))
        factor = jnp.where(t > 0, size / jnp.where(t > 0, t, 1), 0)
        history = History((noise, *state.noise[:-1]), jnp.minimum(state.known + 1, 3))
        return x + size * v - factor * change, history
