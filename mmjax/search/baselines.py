"""The strongest plain samplers: each solver on uniform time steps, and on fitted ones."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float

from mmjax.errors import UserError
from mmjax.evaluation.evaluator import Evaluator
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.problem import Problem
from mmjax.search.trials import SharedNoise, Trials
from mmjax.solvers import get_solver
from mmjax.solvers.grids import fit_grid
from mmjax.storage.store import Store
from mmjax.training.batching import DivergenceError
from mmjax.training.progress import progress_bar

# Its samples are taken as exact. It never evaluates the velocity at t = 1.
_TEACHER = SamplerSpec.of("midpoint", 32)
_TEACHER_PATHS = 32
# For a costly flow: the teacher's paths, and the solvers that their accuracy shortlists.
_FEW_PATHS, _FEW_SOLVERS = 4, 2
# diffusers' schedulers take custom times for these, so a pipeline's export lists theirs.
_WITH_CUSTOM_TIMES = ("euler", "dpmpp_2m")


def most_steps(solver: str, budget: float, nfe: int) -> int:
    """Returns the steps within `budget` for a flow of `nfe`, or 0 for an adaptive solver."""
    per_step = get_solver(solver).nfe_per_step
    return int(budget // (nfe * per_step)) if per_step else 0


class Baselines:
    """Ranks plain samplers by the evaluator's loss against the training examples."""

    def __init__(self, problem: Problem, evaluator: Evaluator, store: Store) -> None:
        self._nfe, self._standardise, self._store = problem.flow.nfe, evaluator.standardise, store
        self._pipeline, count = problem.flow.pipeline, problem.counts.screening
        noise = SharedNoise(problem, {}, "plain", count)
        self._score = Trials(noise, evaluator.loss, Store(store.folder / "baselines")).score
        self._costly = problem.is_costly
        # With continuous conditions, a score hardly sees how narrow one condition's samples are.
        by_accuracy = self._costly or evaluator.has_continuous_conditions
        self._grid_loss = self._error if by_accuracy else self._score
        paths = _FEW_PATHS if self._costly else min(_TEACHER_PATHS, count // 4)
        self._paths = SharedNoise(problem, {}, "grid", paths)

    def ranked(
        self, solvers: Sequence[str], budget: float, others: Sequence[SamplerSpec] = ()
    ) -> list[SamplerSpec]:
        """Returns each solver at the most steps within `budget`, and any `others`, best first.

        Of a costly flow's solvers, it returns only a shortlist.
        """
        counts = {name: n for name in solvers if (n := most_steps(name, budget, self._nfe))}
        specs, uniform = list(others), [SamplerSpec.of(*each) for each in counts.items()]
        uniform = self._shortlist(uniform) if self._costly else uniform
        with progress_bar(f"plain samplers within {budget:.3g}", "solvers", len(uniform)) as bar:
            for spec in uniform:
                specs.append(self._better_grid(spec.solver, spec.steps))
                bar.update()
        finite = (spec for spec in dict.fromkeys(specs) if self._score(spec) < math.inf)
        return sorted(finite, key=self._score)

    def leader(self, ranked: Sequence[SamplerSpec]) -> SamplerSpec:
        """Returns the first of `ranked`, or its solver with fewer steps while that is no worse."""
        if not ranked:
            raise UserError(
                "Every solver reached NaN or infinite values. Check that the velocity goes from "
                "noise at t = 0 to data at t = 1, and that any features= or objective= takes "
                "samples beyond the data's range, or raise the budget."
            )
        best = ranked[0]
        for steps in range(best.steps - 1, 0, -max(1, best.steps // 8)):
            if self._score(fewer := self._better_grid(best.solver, steps)) > self._score(best):
                break
            best = fewer
        return best

    def most_accurate(self, ranked: Sequence[SamplerSpec]) -> SamplerSpec:
        """Returns the sampler whose samples have the least median distance to the teacher's."""
        return min(ranked, key=self._error) if len(ranked) > 1 else ranked[0]

    def _shortlist(self, specs: list[SamplerSpec]) -> list[SamplerSpec]:
        """A distance to the teacher takes a tenth of the samples that a score does."""
        errors = sorted(map(self._error, specs))[:_FEW_SOLVERS]
        # Euler's method is seldom accurate, but its smooth samples may score best on a weak flow.
        always = _WITH_CUSTOM_TIMES if self._pipeline else ("euler",)
        return [each for each in specs if self._error(each) in errors or each.solver in always]

    def _error(self, spec: SamplerSpec) -> float:
        def measure() -> dict[str, float]:
            # The median, because a few paths always end in another mode.
            return {"error": float(np.median(np.linalg.norm(self._misses(spec), axis=1)))}

        try:
            return self._store.record("error", measure, spec.record())["error"]
        except DivergenceError:
            return math.inf

    def _better_grid(self, solver: str, steps: int) -> SamplerSpec:
        return min(self._grids(SamplerSpec.of(solver, steps)), key=self._grid_loss)

    def _grids(self, uniform: SamplerSpec) -> Iterator[SamplerSpec]:
        def misses(times: Float[np.ndarray, " times"]) -> Float[np.ndarray, " errors"]:
            return self._misses(SamplerSpec.of(uniform.solver, times)).ravel()

        def fit() -> dict[str, list[float]]:
            try:
                return {"fitted": fit_grid(misses, uniform.steps).tolist()}
            except DivergenceError:
                return {"fitted": list(uniform.times)}

        yield uniform
        if uniform.steps > 1 and get_solver(uniform.solver).nfe_per_step:
            times = self._store.record("grid", fit, uniform.record())["fitted"]
            yield SamplerSpec.of(uniform.solver, times)
            own = self._pipeline.grid_from_zero(uniform.steps) if self._pipeline else []
            if len(own) == len(times):
                yield SamplerSpec.of(uniform.solver, own)

    def _misses(self, spec: SamplerSpec) -> Float[np.ndarray, "paths size"]:
        return self._standardised(spec) - self._teacher

    def _standardised(self, spec: SamplerSpec) -> Float[np.ndarray, "paths size"]:
        z = self._standardise(self._paths.states(spec))
        return z.reshape(len(z), -1)

    @cached_property
    def _teacher(self) -> Float[np.ndarray, "paths size"]:
        return self._standardised(_TEACHER)
