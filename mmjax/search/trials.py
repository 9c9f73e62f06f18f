"""Trials: many samplers' samples from the same noise, and their scores."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float, PyTree

from mmjax.evaluation.examples import Examples
from mmjax.fields import Batch, Field
from mmjax.randomness import sample_keys
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.spec import CorrectionSpec, SamplerSpec
from mmjax.search.problem import Problem
from mmjax.solvers import has_history
from mmjax.storage.files import read_record
from mmjax.storage.store import Store
from mmjax.training.batching import DivergenceError, equal_batch_size, finite, map_batches

type States = Float[np.ndarray, "count *shape"]


class SharedNoise:
    """Draws `count` samples of any sampler from one noise, which the word `purpose` seeds.

    Samplers that agree up to some time share the solve up to there.
    """

    def __init__(
        self, problem: Problem, correctors: Mapping[str, Field], purpose: str, count: int
    ) -> None:
        self._problem, self._correctors, self._key = problem, correctors, problem.key(purpose)
        self._indices, self._cond = np.arange(count), problem.source.cond(self._key, count)
        self._batch_size = equal_batch_size(count, problem.batch_size)
        self._arrival = lru_cache(maxsize=12)(self._solve_to)
        self._last_move = lru_cache(maxsize=4)(self._move_at_the_end)

    def samples(self, spec: SamplerSpec, shared: int = 0) -> Examples:
        """The solve up to step `shared` is kept for other samplers."""
        return Examples(self._problem.as_delivered(self.states(spec, shared)), self._cond)

    def relative_move(self, spec: SamplerSpec, corrector: str, step: int) -> float:
        """Returns the RMS displacement of the samples that reach `step`, over their spread."""
        if step == spec.steps:
            x, moves = self._last_move(spec, corrector)
        else:
            x = self._arrival(_before(spec, step), step)
            moves = self._move(spec, x, corrector, step)
        return float(np.sqrt(np.mean(moves**2) / np.mean(x.var(axis=0))))

    def states(self, spec: SamplerSpec, shared: int = 0) -> States:
        corrections = sorted(spec.corrections, key=lambda each: each.step == spec.steps)
        if corrections and (final := corrections[-1]).step == spec.steps:
            # At the last time, another alpha needs no call of the corrector.
            x, moves = self._last_move(spec.with_corrections(*corrections[:-1]), final.corrector)
            with np.errstate(over="ignore"):
                return finite(x + np.float32(final.alpha) * moves)
        if shared == spec.steps or not corrections:
            return self._arrival(spec, spec.steps)
        return self._run(spec, shared, None)

    def _move_at_the_end(self, spec: SamplerSpec, corrector: str) -> tuple[States, States]:
        x = self.states(spec, spec.steps)
        return x, self._move(spec, x, corrector, spec.steps)

    def _move(self, spec: SamplerSpec, x: States, corrector: str, step: int) -> States:
        unit = self._sampler(spec.with_corrections(CorrectionSpec(corrector, step, 1.0)))
        return self._map(partial(unit.correct_at, step=step), x) - x

    def _solve_to(self, spec: SamplerSpec, step: int) -> States:
        if step > 0:
            return self._run(spec, max((each.step for each in spec.corrections), default=0), step)
        return np.asarray(
            self._problem.source.start(self._key, self._indices, self._problem.shape).x
        )

    def _run(self, spec: SamplerSpec, start: int, stop: int | None) -> States:
        # Only x is kept at an arrival, so a solver with history must start from the noise.
        start = 0 if has_history(spec.solver) else start
        # All samplers have the same noise, so it is kept under one key.
        x = self._arrival(_before(spec, start) if start else _ANY, start)
        sampler = self._sampler(spec)
        x = x if start else np.float32(sampler.noise_scale) * x
        return self._map(partial(sampler.run, start=start, stop=stop), x)

    def _sampler(self, spec: SamplerSpec) -> Sampler:
        problem = self._problem
        return spec.build(problem.flow, problem.shape, problem.source, self._correctors)

    def _map(self, move: Callable[..., Batch], x: States) -> States:
        def run(x: Batch, indices: jax.Array, cond: PyTree | None) -> Batch:
            return move(x, sample_keys(self._key, indices), cond=cond)

        batches = map_batches(run, x, self._indices, self._cond, batch_size=self._batch_size)
        return np.concatenate(list(batches))


class Trials:
    """Scores samplers by the `loss` of their samples, and keeps each score in `store`."""

    def __init__(
        self,
        noise: SharedNoise,
        loss: Callable[[Examples], float],
        store: Store,
        on_trial: Callable[[], object] = lambda: None,
    ) -> None:
        self.noise, self.store, self._loss, self.on_trial = noise, store, loss, on_trial
        self._scores: dict[SamplerSpec, float] = {}

    def score(self, spec: SamplerSpec, shared: int = 0) -> float:
        """Lower is better, and a sampler that diverges scores infinity."""

        def measure() -> dict[str, float | None]:
            self.on_trial()
            try:
                return {"score": self._loss(self.noise.samples(spec, shared))}
            except DivergenceError:
                return {"score": None}

        if spec not in self._scores:
            self._scores[spec] = _score(self.store.record("trial", measure, spec.record()))
        return self._scores[spec]


def read_trials(folder: Path) -> dict[SamplerSpec, float]:
    records = map(read_record, sorted(folder.glob("trial-*.json")))
    return {SamplerSpec.from_record(record): _score(record) for record in records}


def _score(record: dict) -> float:
    # JSON has no infinity.
    return math.inf if record["score"] is None else record["score"]


def _before(spec: SamplerSpec, step: int) -> SamplerSpec:
    return spec.with_corrections(*(each for each in spec.corrections if each.step < step))


_ANY = SamplerSpec.of("euler", 1)
