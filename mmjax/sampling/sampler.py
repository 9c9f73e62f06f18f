"""The corrected sampler: Algorithms 1 and 3 of the paper, for any solver and grid.

It alternates two compiled programs, a scan of flow steps and a correction. Keeping them apart
compiles each network once whatever the schedule, and keeps a classifier's gradient out of the
scan, where a CPU would run it many times slower.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Key, PRNGKeyArray, PyTree

from mmjax import randomness
from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, Field, Scalar, Time, as_state, bind
from mmjax.flows.adapters import calls_in
from mmjax.flows.integrate import Grid, advance, time_grid
from mmjax.flows.marginals import invert
from mmjax.flows.solvers import Adaptive, get_solver
from mmjax.sampling.cost import count_calls, operations
from mmjax.sampling.origin import Origin
from mmjax.sampling.schedule import Correction, Schedule, is_known, is_zero

_NEEDS_KEY = "A correction with a nonzero beta adds noise, so it needs key=."


def sample(
    velocity: Field,
    x0: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str = "rk4",
    corrector: Field | None = None,
    schedule: Schedule | None = None,
    corrections: Sequence[Correction] = (),
    parallel: bool = False,
    key: PRNGKeyArray | None = None,
    cond: PyTree | None = None,
) -> Batch:
    """Carries `x0` through the flow, correcting it before the steps that are named.

    Args:
        velocity: The flow, `velocity(t, x)`.
        x0: The batch to start from.
        steps: The number of even steps from t = 0 to t = 1.
        times: Any increasing grid, in place of `steps`.
        solver: A solver's name.
        corrector: A displacement, `corrector(t, x)`, that is applied as `schedule` says.
        schedule: An alpha and a beta for each time of the grid.
        corrections: The general form, which may repeat a step or mix correctors. Those at one
            step are applied in order. The last time never gets noise.
        parallel: A step and its corrections all read the same x, and their moves are added. The
            last time then has no correction, and no entry in `schedule`.
        key: The source of the corrections' noise: one key, or one for each sample.
        cond: A batched pytree, which the flow and correctors then get as a third argument.
            A number, or an array with one row, is repeated for all samples.
    """
    grid = time_grid(steps, times)
    if (corrector is None) != (schedule is None):
        raise UserError("Give corrector= and schedule= together.")
    if corrector is not None and schedule is not None:
        corrections = [*schedule.corrections(corrector, len(grid) - 1, parallel), *corrections]
    sampler = Sampler(velocity, np.shape(x0)[1:], grid, solver, tuple(corrections), parallel)
    return sampler.from_noise(x0, key, cond=cond)


@dataclass(frozen=True, eq=False)
class Sampler:
    """A flow over examples of `shape`, with the way to solve it and to correct it."""

    velocity: Field
    shape: tuple[int, ...]
    grid: Grid
    solver: str
    corrections: tuple[Correction, ...] = ()
    parallel: bool = False
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        last = self.steps - self.parallel
        for correction in self.corrections:
            if not 0 <= correction.step <= last:
                raise UserError(f"A correction is at step {correction.step}, outside 0 to {last}.")

    def __call__(self, key: PRNGKeyArray, count: int, *, cond: PyTree | None = None) -> Batch:
        """Draws `count` samples in one batch. Sample i depends only on `key` and i.

        `cond` has a row for each sample, or is one condition for all. A conditional sampler that
        is given none takes those of its data, in their frequencies.
        """
        if cond is not None:
            cond = self.origin.checked(cond, count)
        return self.draw(key, np.arange(count), cond)

    def draw(
        self, key: PRNGKeyArray, indices: Int[ArrayLike, " batch"], cond: PyTree | None = None
    ) -> Batch:
        start = self.origin.start(key, indices, self.shape, draw_cond=cond is None)
        return self.run(start.x, start.keys, cond=start.cond if cond is None else cond)

    def from_noise(
        self, x0: BatchLike, key: PRNGKeyArray | None = None, *, cond: PyTree | None = None
    ) -> Batch:
        x, cond = self._checked(x0, cond)
        return self.run(x, None if key is None else randomness.one_key_each(key, len(x)), cond=cond)

    def invert(self, x1: BatchLike, *, cond: PyTree | None = None) -> Batch:
        """Solves the same flow backwards over the same grid. Corrections play no part."""
        x, cond = self._checked(x1, cond)
        return invert(self.velocity, x, times=self.grid, solver=self.solver, cond=cond)

    def run(
        self,
        x: Batch,
        keys: Key[Array, " batch"] | None,
        *,
        start: int = 0,
        stop: int | None = None,
        cond: PyTree | None = None,
    ) -> Batch:
        """Goes from the arrival at time number `start` to the end, or to the arrival at `stop`."""
        flow, position = bind(self.velocity, cond), start

        def solve(x: Batch, first: int, last: int) -> Batch:
            return advance(flow, x, self.grid[first : last + 1], self.solver)

        for step, corrections in groupby(self._applied, lambda correction: correction.step):
            if step < start or (stop is not None and step >= stop):
                continue
            arrived, position = solve(x, position, step), step + self.parallel
            x = solve(arrived, step, position)
            for repeat, correction in enumerate(corrections):
                read = arrived if self.parallel else x
                x = self._correct(x, read, correction, repeat, keys, cond)
        return solve(x, position, self.steps if stop is None else stop)

    def corrected(
        self, x: Batch, keys: Key[Array, " batch"], step: int, cond: PyTree | None = None
    ) -> Batch:
        """Applies the corrections of one time, and takes no step."""
        for repeat, correction in enumerate(each for each in self._applied if each.step == step):
            x = self._correct(x, x, correction, repeat, keys, cond)
        return x

    def _correct(
        self,
        x: Batch,
        read: Batch,
        correction: Correction,
        repeat: int,
        keys: Key[Array, " batch"] | None,
        cond: PyTree | None,
    ) -> Batch:
        step = correction.step
        beta = 0.0 if step == self.steps else correction.beta
        if keys is None and not is_zero(beta):
            if is_known(beta):
                raise UserError(_NEEDS_KEY)
            x = eqx.error_if(x, beta != 0, _NEEDS_KEY)
        # A correction's noise stays the same when corrections at other steps come or go.
        stream = np.asarray(1 + step + repeat * len(self.grid), np.int32)
        t, alpha, beta = (
            jnp.asarray(v, x.dtype) for v in (self.grid[step], correction.alpha, beta)
        )
        return _move(bind(correction.corrector, cond), x, read, t, alpha, beta, keys, stream)

    def _checked(self, x: BatchLike, cond: PyTree | None) -> tuple[Batch, PyTree | None]:
        x = as_state(x)
        if x.shape[1:] != self.shape:
            raise UserError(f"Expected a batch of examples of shape {self.shape}, not {x.shape}.")
        return x, self.origin.checked(cond, len(x))

    @property
    def steps(self) -> int:
        return len(self.grid) - 1

    @property
    def flow_calls(self) -> int:
        """Evaluations of the flow a sample. An adaptive solver's are counted on 64 samples."""
        method = get_solver(self.solver)
        if not isinstance(method, Adaptive):
            return calls_in(self.velocity) * method.calls_per_step * self.steps
        return calls_in(self.velocity) * count_calls(
            self.velocity, lambda v: replace(self, velocity=v)(jax.random.key(0), 64)
        )

    @property
    def cost(self) -> float:
        """The work of one sample in flow evaluations, with the corrections' arithmetic."""
        return self.flow_calls + self.correction_cost

    @property
    def correction_cost(self) -> float:
        cond = self.origin.conditions
        work = sum(operations(each.corrector, self.shape, cond) for each in self._applied)
        return work / self.operations_a_call if work else 0.0

    @property
    def operations_a_call(self) -> float:
        """The arithmetic of the unit of cost."""
        work = operations(self.velocity, self.shape, self.origin.conditions)
        return max(work, 1) / calls_in(self.velocity)

    @property
    def _applied(self) -> list[Correction]:
        applied = (correction for correction in self.corrections if not is_zero(correction.alpha))
        return sorted(applied, key=lambda correction: correction.step)


@eqx.filter_jit
def _move(
    corrector: Field,
    x: Batch,
    read: Batch,
    t: Time,
    alpha: Scalar,
    beta: Scalar,
    keys: Key[Array, " batch"] | None,
    stream: Int[ArrayLike, ""],
) -> Batch:
    if keys is not None:
        read += beta * randomness.normal(keys, stream, x.shape[1:])
    return x + alpha * corrector(t, read)
