"""The corrected sampler: Algorithm 1 of the paper, for any solver and grid.

It alternates two compiled programs, a scan of flow steps and a correction. Keeping them apart
compiles each network once whatever the schedule, and keeps a classifier's gradient out of the
scan, where a CPU would run it many times slower.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Key, PRNGKeyArray, PyTree

from mmjax import randomness
from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, Field, Scalar, Time, as_state, bind
from mmjax.flows.integrate import Grid, advance, time_grid
from mmjax.flows.solvers import FixedStep, get_solver
from mmjax.sampling.cost import count_calls, operations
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
        key: The source of the corrections' noise: one key, or one for each sample.
        cond: A batched pytree, which the flow and correctors then get as a third argument.
    """
    grid = time_grid(steps, times)
    if (corrector is None) != (schedule is None):
        raise UserError("Give corrector= and schedule= together.")
    if corrector is not None and schedule is not None:
        corrections = [*schedule.corrections(corrector, len(grid) - 1), *corrections]
    sampler = Sampler(velocity, np.shape(x0)[1:], grid, solver, tuple(corrections))
    return sampler.from_noise(x0, key, cond=cond)


@dataclass(frozen=True, eq=False)
class Sampler:
    """A flow over examples of `shape`, with the way to solve it and to correct it."""

    velocity: Field
    shape: tuple[int, ...]
    grid: Grid
    solver: str
    corrections: tuple[Correction, ...] = ()

    def __post_init__(self) -> None:
        for correction in self.corrections:
            if not 0 <= correction.step <= self.steps:
                raise UserError(
                    f"A correction is at step {correction.step}, outside 0 to {self.steps}."
                )

    def __call__(self, key: PRNGKeyArray, count: int, *, cond: PyTree | None = None) -> Batch:
        """Draws `count` samples in one batch. Sample i depends only on `key` and i."""
        return self.from_keys(randomness.one_key_each(key, count), cond=cond)

    def from_keys(self, keys: Key[Array, " batch"], *, cond: PyTree | None = None) -> Batch:
        return self.from_noise(randomness.source_noise(keys, self.shape), keys, cond=cond)

    def from_noise(
        self, x0: BatchLike, key: PRNGKeyArray | None = None, *, cond: PyTree | None = None
    ) -> Batch:
        x = as_state(x0)
        if x.shape[1:] != self.shape:
            raise UserError(f"Expected a batch of examples of shape {self.shape}, not {x.shape}.")
        return self.run(x, None if key is None else randomness.one_key_each(key, len(x)), cond=cond)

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
        repeats: Counter[int] = Counter()
        for correction in self._applied:
            step = correction.step
            if step < start or (stop is not None and step >= stop):
                continue
            x, position = advance(flow, x, self.grid[position : step + 1], self.solver), step
            beta = 0.0 if step == self.steps else correction.beta
            if keys is None and not is_zero(beta):
                if is_known(beta):
                    raise UserError(_NEEDS_KEY)
                x = eqx.error_if(x, beta != 0, _NEEDS_KEY)
            # A correction's noise stays the same when corrections at other steps come or go.
            stream = np.asarray(1 + step + repeats[step] * len(self.grid), np.int32)
            repeats[step] += 1
            t, alpha, beta = (
                jnp.asarray(value, x.dtype) for value in (self.grid[step], correction.alpha, beta)
            )
            x = _correct(bind(correction.corrector, cond), x, t, alpha, beta, keys, stream)
        return advance(
            flow, x, self.grid[position : None if stop is None else stop + 1], self.solver
        )

    @property
    def steps(self) -> int:
        return len(self.grid) - 1

    @property
    def flow_calls(self) -> int:
        """Evaluations of the flow a sample. An adaptive solver's are counted on 64 samples."""
        method = get_solver(self.solver)
        if isinstance(method, FixedStep):
            return method.calls_per_step * self.steps
        return count_calls(
            self.velocity, lambda v: replace(self, velocity=v)(jax.random.key(0), 64)
        )

    @property
    def cost(self) -> float:
        """The work of one sample in flow evaluations, with the corrections' arithmetic."""
        return self.flow_calls + self.correction_cost

    @property
    def correction_cost(self) -> float:
        work = sum(operations(correction.corrector, self.shape) for correction in self._applied)
        return work / operations(self.velocity, self.shape) if work else 0.0

    @property
    def _applied(self) -> list[Correction]:
        applied = (correction for correction in self.corrections if not is_zero(correction.alpha))
        return sorted(applied, key=lambda correction: correction.step)


@eqx.filter_jit
def _correct(
    corrector: Field,
    x: Batch,
    t: Time,
    alpha: Scalar,
    beta: Scalar,
    keys: Key[Array, " batch"] | None,
    stream: Int[ArrayLike, ""],
) -> Batch:
    if keys is None:
        return x + alpha * corrector(t, x)
    return x + alpha * corrector(t, x + beta * randomness.normal(keys, stream, x.shape[1:]))
