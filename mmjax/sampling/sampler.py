"""The corrected sampler: Algorithms 1 and 3 of the paper, for any solver and grid.

It alternates two compiled programs, a scan of flow steps and a correction. Keeping them apart
compiles each network once whatever the schedule, and keeps a classifier's gradient out of the
scan, where a CPU would run it many times slower.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Key, PRNGKeyArray, PyTree

from mmjax import randomness
from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, Field, Scalar, Time, as_state, bind
from mmjax.flows.conditions import batch_conditions
from mmjax.flows.flow import Flow, as_flow
from mmjax.flows.marginals import invert
from mmjax.sampling.cost import charged, cost_of, count_calls
from mmjax.sampling.schedule import Correction, Schedule, is_known, is_zero
from mmjax.sampling.source import SourceDistribution
from mmjax.solvers import get_solver
from mmjax.solvers.adams_bashforth import FittedAdamsBashforth
from mmjax.solvers.integrate import advance, time_grid
from mmjax.solvers.interface import Grid, Solver

if TYPE_CHECKING:
    from mmjax.export.files import Folder

_NEEDS_KEY = "A correction with a nonzero beta adds noise, so it needs key=."


def sample(
    velocity: Field,
    x0: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str | Solver = "rk4",
    corrector: Field | None = None,
    schedule: Schedule | None = None,
    corrections: Sequence[Correction] = (),
    parallel: bool = False,
    key: PRNGKeyArray | None = None,
    cond: PyTree | None = None,
) -> Batch:
    """Solves the flow from `x0`, with optional corrections between the steps.

    A correction at time t is x ← x + alpha · corrector(t, x + beta · ε), for ε ~ N(0, I).

    Args:
        velocity: The flow, `velocity(t, x)`.
        x0: [batch, *shape], the points to start from.
        steps: The number of uniform steps from t = 0 to t = 1.
        times: Any increasing grid, in place of `steps`.
        solver: A solver, or its name.
        corrector: A function `corrector(t, x)` that returns a displacement.
        schedule: The corrector's alpha and beta at each time of the grid.
        corrections: The general form, which may repeat a step or mix correctors. Corrections at
            one step are applied in order. The last time never gets noise.
        parallel: A step and its corrections all read the same x, and their moves are added. The
            last time then has no correction, and no entry in `schedule`.
        key: The source of ε: one key, or one for each sample.
        cond: A batched pytree, which the flow and correctors get as a third argument.
            A number, or an array with one row, is repeated for all samples.

    Returns:
        [batch, *shape], the samples. A `Flow` with latents decodes them.

    Example:
        >>> schedule = mmjax.Schedule(alpha=[0, 0, 0.3, 0, 1.0])
        >>> mmjax.sample(velocity, x0, steps=4, corrector=corrector, schedule=schedule).shape
        (64, 2)
    """
    grid = time_grid(steps, times)
    if (corrector is None) != (schedule is None):
        raise UserError("Give corrector= and schedule= together.")
    if corrector is not None and schedule is not None:
        corrections = [*schedule.corrections(corrector, len(grid) - 1, parallel), *corrections]
    # Here x0 is a state at the grid's first time, which a pipeline's flow must not scale as noise.
    flow = replace(as_flow(velocity), pipeline=None)
    sampler = Sampler(flow, np.shape(x0)[1:], grid, solver, tuple(corrections), parallel)
    return sampler.from_noise(x0, key, cond=cond)


@dataclass(frozen=True, eq=False)
class Sampler:
    """A flow, with the solver, time steps and corrections that draw its samples.

    Attributes:
        velocity: The flow, `velocity(t, x)`.
        shape: The shape of one `x`.
        grid: The increasing times of the steps, from 0 to 1.
        solver: A solver, or its name.
        corrections: The `Correction`s to apply between the steps.
        parallel: As in `sample`.
        source: What samples start from, and their conditions. By default, standard normal noise.
        restart: A multistep solver forgets its history at each correction.
        budget: The cost that it was chosen for, if any. Its scheduler accepts that many steps.
        plain_times: The best times within that budget for each solver, which `export` also writes.

    Example:
        >>> sampler = mmjax.Sampler(velocity, (2,), np.linspace(0, 1, 5), "midpoint")
        >>> sampler(key, 64).shape, sampler.cost
        ((64, 2), 8.0)
    """

    velocity: Field
    shape: tuple[int, ...]
    grid: Grid
    solver: str | Solver
    corrections: tuple[Correction, ...] = ()
    parallel: bool = False
    source: SourceDistribution = field(default_factory=SourceDistribution)
    restart: bool = False
    budget: float | None = None
    plain_times: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        last = self.steps - self.parallel
        for correction in self.corrections:
            if not 0 <= correction.step <= last:
                raise UserError(f"A correction is at step {correction.step}, outside 0 to {last}.")

    def __call__(self, key: PRNGKeyArray, count: int, *, cond: PyTree | None = None) -> Batch:
        """Draws `count` samples in one batch. Sample i depends only on `key` and i.

        `cond` has a row for each sample, or is one condition for all. Without it, a conditional
        sampler takes the conditions of its data, in their frequencies.
        """
        cond = None if cond is None else self._checked_cond(cond, count)
        return self.draw(key, np.arange(count), cond)

    def from_noise(
        self, x0: BatchLike, key: PRNGKeyArray | None = None, *, cond: PyTree | None = None
    ) -> Batch:
        """Returns the samples that start from `x0`. Corrections that add noise need `key`."""
        x, cond = self._checked(x0, cond)
        keys = None if key is None else randomness.one_key_each(key, len(x))
        return self.flow.decode(self.run(self.noise_scale * x, keys, cond=cond))

    def invert(self, x1: BatchLike, *, cond: PyTree | None = None) -> Batch:
        """Solves the flow backwards from `x1` over the same grid, without corrections.

        A fitted solver's weights serve only forwards, so plain `ab2` then solves back to t = 0.
        """
        if isinstance(self.solver, FittedAdamsBashforth):
            return replace(self, solver="ab2", grid=np.union1d(0, self.grid)).invert(x1, cond=cond)
        x, cond = self._checked(self.flow.encode(x1), cond)
        x = invert(self.flow.velocity, x, times=self.grid, solver=self.solver, cond=cond)
        return x / self.noise_scale

    def export(self, folder: "Folder") -> None:
        """Writes this sampler as a scheduler for diffusers, and its times as plain lists.

        Args:
            folder: Gets `scheduler_config.json`, which `DiffusersScheduler.from_pretrained` reads,
                and `schedule.json`. Only files of an earlier export are replaced.

        Raises:
            UserError: The solver is adaptive or not linear, the samples don't start from noise,
                or a correction adds noise or is neither the denoiser nor `moments`.

        Example:
            >>> sampler.export("fast/")  # doctest: +SKIP
            >>> pipe.scheduler = mmjax.DiffusersScheduler.from_pretrained("fast/")  # doctest: +SKIP
        """
        from mmjax.export.files import export_sampler

        export_sampler(self, folder)

    def draw(
        self, key: PRNGKeyArray, indices: Int[ArrayLike, " batch"], cond: PyTree | None = None
    ) -> Batch:
        start = self.source.start(key, indices, self.shape, draw_cond=cond is None)
        cond = start.cond if cond is None else cond
        cond = self.flow.default_cond(indices) if cond is None else cond
        return self.flow.decode(self.run(self.noise_scale * start.x, start.keys, cond=cond))

    def run(
        self,
        x: Batch,
        keys: Key[Array, " batch"] | None,
        *,
        start: int = 0,
        stop: int | None = None,
        cond: PyTree | None = None,
    ) -> Batch:
        # From grid[start], before its corrections, to grid[stop] before its own, or to the end.
        velocity, solver = bind(self.flow.velocity, cond), get_solver(self.solver)
        position, reached = (x, solver.init(x)), start
        for step, corrections in groupby(self._applied, lambda correction: correction.step):
            if step < start or (stop is not None and step >= stop):
                continue
            arrived = advance(velocity, position, self.grid, solver, reached, step)
            arrived = (arrived[0], solver.init(x)) if self.restart else arrived
            reached = step + self.parallel
            x, state = advance(velocity, arrived, self.grid, solver, step, reached)
            for repeat, correction in enumerate(corrections):
                read = arrived[0] if self.parallel else x
                x = self._correct(x, read, correction, repeat, keys, cond)
            position = x, solver.init(x) if self.restart else state
        last = self.steps if stop is None else stop
        return advance(velocity, position, self.grid, solver, reached, last)[0]

    def correct_at(
        self, x: Batch, keys: Key[Array, " batch"] | None, step: int, cond: PyTree | None = None
    ) -> Batch:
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
        return x, self._checked_cond(cond, len(x))

    def _checked_cond(self, cond: PyTree | None, count: int) -> PyTree | None:
        if self.source.conditions is not None:
            return self.source.checked(cond, count)
        cond = self.flow.default_cond(np.arange(count)) if cond is None else cond
        return batch_conditions(cond, count, self.flow.conditions)

    @property
    def noise_scale(self) -> Scalar | float:
        """The first state over the noise: 1, unless a pipeline's grid starts after t = 0."""
        pipeline = self.flow.pipeline
        return 1.0 if pipeline is None else pipeline.noise_scale(self.grid[0])

    @property
    def flow(self) -> Flow:
        return as_flow(self.velocity)

    @property
    def steps(self) -> int:
        return len(self.grid) - 1

    @property
    def flow_nfe(self) -> int:
        """The flow's evaluations for one sample. An adaptive solver's are counted on 64 samples."""
        flow, per_step = self.flow, get_solver(self.solver).nfe_per_step
        if per_step is not None:
            return flow.nfe * per_step * self.steps
        key = jax.random.key(0)
        return flow.nfe * count_calls(flow.velocity, lambda v: replace(self, velocity=v)(key, 64))

    @property
    def cost(self) -> float:
        """The FLOPs of one sample, with its corrections, in units of one evaluation of the flow."""
        return self.flow_nfe + self.correction_cost

    @property
    def correction_cost(self) -> float:
        given = self.flow, self.shape, self.source.conditions
        return math.fsum(charged(cost_of(each.corrector, *given)) for each in self._applied)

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
