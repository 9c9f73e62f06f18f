"""Scoring candidate schedules, all on the same noise."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree

from mmjax.fields import Batch, Field
from mmjax.processes import by_leader
from mmjax.randomness import sample_keys
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.schedule import Correction
from mmjax.solvers import has_history
from mmjax.storage.files import read_record, write_record
from mmjax.training.batching import DivergenceError, even_batch_size, finite, map_batches

States: TypeAlias = Float[np.ndarray, "count *shape"]


class Entry(NamedTuple):
    """A correction whose corrector is given by name, so that it can be stored and compared."""

    corrector: str
    step: int
    alpha: float
    beta: float = 0.0


Plan: TypeAlias = tuple[Entry, ...]


def with_plan(sampler: Sampler, correctors: Mapping[str, Field], plan: Plan) -> Sampler:
    corrections = (Correction(e.step, correctors[e.corrector], e.alpha, e.beta) for e in plan)
    return replace(sampler, corrections=tuple(corrections))


def read_trials(path: Path) -> dict[Plan, float]:
    trials = read_record(path)["trials"] if path.exists() else []
    # JSON has no infinity, so a plan that diverged is stored with no score.
    return {tuple(Entry(*e) for e in plan): np.inf if s is None else s for plan, s in trials}


class PlanSamples:
    """Draws samples of a sampler's plans from one noise. Plans share the solve before they part."""

    def __init__(
        self,
        sampler: Sampler,
        correctors: Mapping[str, Field],
        key: PRNGKeyArray,
        count: int,
        batch_size: int,
    ) -> None:
        self.sampler, self._correctors = sampler, correctors
        self._key, self._indices = key, np.arange(count)
        self.cond = sampler.source.cond(key, count)
        self._batch_size = even_batch_size(count, batch_size)
        self._arrival = lru_cache(maxsize=sampler.steps + 2)(self._solve_to)
        self._last_move = lru_cache(maxsize=4)(self._move_at_the_end)

    def relative_move(self, plan: Plan, corrector: str, step: int) -> float:
        """Returns how far an alpha of 1 moves the samples that reach `step`, over their spread."""
        if step == self.sampler.steps:
            x, moves = self._last_move(plan, corrector)
        else:
            x = self._arrival(_before(plan, step), step)
            moves = self._move(x, corrector, step)
        return float(np.sqrt(np.mean(moves**2) / np.mean(x.var(axis=0))))

    def samples(self, plan: Plan, changed: int = 0) -> States:
        """At the last time, another alpha needs no call of the corrector."""
        last = self.sampler.steps
        plan = tuple(sorted(plan, key=lambda entry: entry.step == last))
        if plan and plan[-1].step == last:
            x, moves = self._last_move(plan[:-1], plan[-1].corrector)
            with np.errstate(over="ignore"):
                return finite(x + np.float32(plan[-1].alpha) * moves)
        if changed == last:
            return self._arrival(plan, last)
        start = self._resumable(plan, changed)
        return self._run(plan, self._arrival(_before(plan, start), start), start)

    def _move_at_the_end(self, plan: Plan, corrector: str) -> tuple[States, States]:
        x = self.samples(plan, self.sampler.steps)
        return x, self._move(x, corrector, self.sampler.steps)

    def _move(self, x: States, corrector: str, step: int) -> States:
        unit = self._corrected((Entry(corrector, step, 1.0),))
        return self._map(partial(unit.correct_at, step=step), x) - x

    def _solve_to(self, plan: Plan, step: int) -> States:
        if step == 0:
            start = self.sampler.source.start(self._key, self._indices, self.sampler.shape)
            return np.asarray(start.x)
        earlier = self._resumable(plan, step - 1)
        return self._run(plan, self._arrival(_before(plan, earlier), earlier), earlier, step)

    def _resumable(self, plan: Plan, step: int) -> int:
        """A multistep solve can be taken up only where a correction makes it start afresh."""
        if not has_history(self.sampler.solver):
            return step
        return 0

    def _corrected(self, plan: Plan) -> Sampler:
        return with_plan(self.sampler, self._correctors, plan)

    def _run(self, plan: Plan, x: States, start: int, stop: int | None = None) -> States:
        return self._map(partial(self._corrected(plan).run, start=start, stop=stop), x)

    def _map(self, move: Callable[..., Batch], x: States) -> States:
        def run(x: Batch, indices: jax.Array, cond: PyTree | None) -> Batch:
            return move(x, sample_keys(self._key, indices), cond=cond)

        batches = map_batches(run, x, self._indices, self.cond, batch_size=self._batch_size)
        return np.concatenate(list(batches))


class Trials(PlanSamples):
    """Scores plans by `judge` (lower is better), and keeps the scores in `path` to resume from.

    Searches try no alpha beyond `largest_alpha`, of either sign.
    """

    def __init__(
        self,
        sampler: Sampler,
        correctors: Mapping[str, Field],
        judge: Callable[[Iterable[States]], float],
        *,
        key: PRNGKeyArray,
        count: int,
        batch_size: int,
        path: Path,
        on_trial: Callable[[], object] = lambda: None,
        largest_alpha: float = np.inf,
    ) -> None:
        super().__init__(sampler, correctors, key, count, batch_size)
        self._judge, self.largest_alpha = judge, largest_alpha
        self.path, self._scores, self._on_trial = path, read_trials(path), on_trial

    def score(self, plan: Plan, changed: int = 0) -> float:
        """Returns the score of `plan`. The solve up to step `changed` is shared between plans."""
        if plan not in self._scores:
            try:
                score = self._judge([self.samples(plan, changed)])
                # Hosts that round otherwise would go on to other trials.
                self._scores[plan] = by_leader(lambda: score)
            except DivergenceError:
                self._scores[plan] = np.inf
            trials = [(p, s if np.isfinite(s) else None) for p, s in self._scores.items()]
            write_record(self.path, {"trials": trials})
            self._on_trial()
        return self._scores[plan]


def _before(plan: Plan, step: int) -> Plan:
    return tuple(entry for entry in plan if entry.step < step)
