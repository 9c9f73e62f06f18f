"""ODE solvers by name. Each moves a batch from one time to another, in either direction."""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import diffrax
import jax.numpy as jnp
import numpy as np

from mmjax.errors import look_up
from mmjax.fields import Batch, Field, Time

# The velocity at the start of the step before, and that step's length, or 0 if there was none.
Memory: TypeAlias = tuple[Batch, Time]


def _fourth_order(a: list[list[float]], b: list[float], c: list[float]) -> diffrax.AbstractERK:
    class FourthOrder(diffrax.AbstractERK):
        # No embedded error estimate: these are for fixed grids only.
        tableau: ClassVar = diffrax.ButcherTableau(
            a_lower=tuple(map(np.array, a)), b_sol=np.array(b), b_error=np.zeros(4), c=np.array(c)
        )
        interpolation_cls: ClassVar = diffrax.ThirdOrderHermitePolynomialInterpolation.from_k

        def order(self, terms: diffrax.AbstractTerm) -> int:
            return 4

    return FourthOrder(scan_kind="bounded")


def _term(velocity: Field) -> diffrax.ODETerm:
    return diffrax.ODETerm(lambda t, x, _: velocity(t, x))


@dataclass(frozen=True)
class FixedStep:
    """Crosses an interval in one step of `calls_per_step` evaluations."""

    method: diffrax.AbstractSolver
    calls_per_step: int

    def __call__(self, velocity: Field, x: Batch, start: Time, end: Time) -> Batch:
        # A fresh solver state each step, so that no derivative outlives a correction.
        term = _term(velocity)
        state = self.method.init(term, start, end, x, None)
        return self.method.step(term, start, end, x, None, state, made_jump=False)[0]


@dataclass(frozen=True)
class Adaptive:
    """Crosses an interval in as many steps as `tolerance` needs over the whole batch."""

    method: diffrax.AbstractSolver
    tolerance: float

    def __call__(self, velocity: Field, x: Batch, start: Time, end: Time) -> Batch:
        solution = diffrax.diffeqsolve(
            _term(velocity),
            self.method,
            start,
            end,
            # A given first step spares compiling the network again to choose one.
            dt0=jnp.clip(end - start, -0.05, 0.05),
            y0=x,
            stepsize_controller=diffrax.PIDController(rtol=self.tolerance, atol=self.tolerance),
            throw=False,
        )
        # A failed solve shows as NaN, as a fixed grid's divergence does.
        return jnp.where(solution.result == diffrax.RESULTS.successful, solution.ys[-1], jnp.nan)


@dataclass(frozen=True)
class Multistep:
    """Adams-Bashforth of order 2, on any grid. With no step before it, it takes Euler's."""

    calls_per_step: int = 1

    def __call__(
        self, velocity: Field, x: Batch, start: Time, end: Time, before: Memory
    ) -> tuple[Batch, Memory]:
        (last, last_length), now, length = before, velocity(start, x), end - start
        share = jnp.where(
            last_length == 0, 0, length / (2 * jnp.where(last_length == 0, 1, last_length))
        )
        return x + length * (now + share * (now - last)), (now, length)


Solver = FixedStep | Multistep | Adaptive

_RK4 = _fourth_order(
    a=[[1 / 2], [0, 1 / 2], [0, 0, 1]], b=[1 / 6, 1 / 3, 1 / 3, 1 / 6], c=[1 / 2, 1 / 2, 1]
)
_RK4_38 = _fourth_order(
    a=[[1 / 3], [-1 / 3, 1], [1, -1, 1]], b=[1 / 8, 3 / 8, 3 / 8, 1 / 8], c=[1 / 3, 2 / 3, 1]
)

FIXED_STEP_SOLVERS: dict[str, FixedStep | Multistep] = {
    "euler": FixedStep(diffrax.Euler(), calls_per_step=1),
    "ab2": Multistep(),
    "midpoint": FixedStep(diffrax.Midpoint(scan_kind="bounded"), calls_per_step=2),
    "heun": FixedStep(diffrax.Heun(scan_kind="bounded"), calls_per_step=2),
    "rk4": FixedStep(_RK4, calls_per_step=4),
    "rk4_38": FixedStep(_RK4_38, calls_per_step=4),
}
SOLVERS: dict[str, Solver] = {
    **FIXED_STEP_SOLVERS,
    "dopri5": Adaptive(diffrax.Dopri5(), tolerance=1e-5),
}


def get_solver(name: str) -> Solver:
    return look_up(SOLVERS, name, "solver")
