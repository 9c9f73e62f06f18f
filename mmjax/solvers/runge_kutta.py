"""Explicit Runge-Kutta methods from diffrax, on a fixed grid or with adaptive steps."""

from typing import ClassVar

import diffrax
import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mmjax.fields import Batch, Field
from mmjax.solvers.interface import Grid


class RungeKutta(eqx.Module):
    """Takes one step of `method` between two times of the grid."""

    method: diffrax.AbstractSolver
    nfe_per_step: int = eqx.field(static=True)

    def init(self, x: Batch) -> None:
        return None

    def step(
        self, velocity: Field, n: Array, grid: Grid, x: Batch, state: None
    ) -> tuple[Batch, None]:
        # diffrax's own state starts anew, so that no derivative is reused after a correction.
        interval = _term(velocity), grid[n], grid[n + 1], x, None
        return self.method.step(*interval, self.method.init(*interval), made_jump=False)[0], None


class AdaptiveRungeKutta(eqx.Module):
    """Takes as many steps between two times as `tolerance` needs over the whole batch."""

    method: diffrax.AbstractSolver
    tolerance: float = eqx.field(static=True)
    nfe_per_step: ClassVar[None] = None

    def init(self, x: Batch) -> None:
        return None

    def step(
        self, velocity: Field, n: Array, grid: Grid, x: Batch, state: None
    ) -> tuple[Batch, None]:
        solution = diffrax.diffeqsolve(
            _term(velocity),
            self.method,
            grid[n],
            grid[n + 1],
            # Choosing the first step size automatically would compile the network a second time.
            dt0=jnp.clip(grid[n + 1] - grid[n], -0.05, 0.05),
            y0=x,
            stepsize_controller=diffrax.PIDController(rtol=self.tolerance, atol=self.tolerance),
            throw=False,
        )
        # A failed solve gives NaN, as divergence on a fixed grid does.
        succeeded = solution.result == diffrax.RESULTS.successful
        return jnp.where(succeeded, solution.ys[-1], jnp.nan), None


def _term(velocity: Field) -> diffrax.ODETerm:
    return diffrax.ODETerm(lambda t, x, _: velocity(t, x))


def _fourth_order(a: list[list[float]], b: list[float], c: list[float]) -> RungeKutta:
    class FourthOrder(diffrax.AbstractERK):
        # No embedded error estimate: these are for fixed grids only.
        tableau: ClassVar = diffrax.ButcherTableau(
            a_lower=tuple(map(np.array, a)), b_sol=np.array(b), b_error=np.zeros(4), c=np.array(c)
        )
        interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

        def order(self, terms: diffrax.AbstractTerm) -> int:
            return 4

    return RungeKutta(FourthOrder(scan_kind="bounded"), nfe_per_step=4)


RK4 = _fourth_order(
    a=[[1 / 2], [0, 1 / 2], [0, 0, 1]], b=[1 / 6, 1 / 3, 1 / 3, 1 / 6], c=[1 / 2, 1 / 2, 1]
)
RK4_38 = _fourth_order(
    a=[[1 / 3], [-1 / 3, 1], [1, -1, 1]], b=[1 / 8, 3 / 8, 3 / 8, 1 / 8], c=[1 / 3, 2 / 3, 1]
)
