"""The strongest plain samplers: each solver on its even grid, and on one fitted to the flow."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mmjax.errors import UserError
from mmjax.evaluation.check import TEACHER, solver_error
from mmjax.evaluation.evaluator import Evaluator
from mmjax.flows.flow import as_flow
from mmjax.sampling.sampler import Sampler
from mmjax.search.problem import Problem
from mmjax.solvers import SOLVERS
from mmjax.solvers.grids import fit_grid
from mmjax.solvers.integrate import time_grid
from mmjax.training.batching import DivergenceError
from mmjax.training.progress import progress_bar

_GRID_PATHS = 32


class Ranked(NamedTuple):
    """A plain sampler, and its FD: infinite if it diverges."""

    fd: float
    sampler: Sampler


class PlainSamplers:
    def __init__(self, problem: Problem, evaluator: Evaluator) -> None:
        self._problem, self._evaluator = problem, evaluator
        self._paths = min(_GRID_PATHS, problem.share(20) // 4)

    def steps_within(self, solver: str, budget: float) -> int:
        calls = SOLVERS[solver].nfe_per_step * as_flow(self._problem.velocity).nfe
        return int(budget // calls)

    def rank(self, solvers: Sequence[str], budget: float) -> list[Ranked]:
        """Returns each solver at the most steps within `budget`, on its better grid, best first."""
        counts = {solver: self.steps_within(solver, budget) for solver in solvers}
        counts = {solver: steps for solver, steps in counts.items() if steps}
        ranked = []
        with progress_bar(f"plain samplers within {budget:.3g}", "solvers", len(counts)) as bar:
            for solver, steps in counts.items():
                ranked.append(self._better_grid(solver, steps))
                bar.update()
        return sorted((each for each in ranked if each.fd < math.inf), key=lambda each: each.fd)

    def leader(self, ranked: Sequence[Ranked]) -> Sampler:
        """Returns the first of `ranked`, or its solver with fewer steps while that is no worse."""
        if not ranked:
            raise UserError(
                "Every solver reached NaN or infinite values. Check that the velocity goes from "
                "noise at t = 0 to data at t = 1, and that any features= take samples beyond the "
                "data's range, or raise the budget."
            )
        best = ranked[0]
        for steps in range(best.sampler.steps - 1, 0, -max(1, best.sampler.steps // 8)):
            if (fewer := self._better_grid(best.sampler.solver, steps)).fd > best.fd:
                break
            best = fewer
        return best.sampler

    def most_accurate(self, ranked: Sequence[Ranked]) -> Sampler:
        """Returns the one whose samples are nearest to the teacher's."""

        def errors() -> list[float]:
            return [solver_error(self._miss(each.sampler)) for each in ranked]

        try:
            return ranked[int(np.argmin(self._problem.remember("errors", errors)))].sampler
        except DivergenceError:
            return ranked[0].sampler

    def _better_grid(self, solver: str, steps: int) -> Ranked:
        problem = self._problem
        found = problem.remember(f"{solver}x{steps}", lambda: list(self._try(solver, steps)))
        ranked = (Ranked(fd, problem.plain(solver, np.array(grid))) for fd, grid in found)
        even = Ranked(math.inf, problem.plain(solver, time_grid(steps)))
        return min(ranked, key=lambda each: each.fd, default=even)

    def _try(self, solver: str, steps: int) -> Iterator[tuple[float, list[float]]]:
        even = self._problem.plain(solver, time_grid(steps))
        try:
            yield self._fd(even), even.grid.tolist()
            if steps > 1:
                grid = fit_grid(lambda grid: self._miss(replace(even, grid=grid)).ravel(), steps)
                yield self._fd(replace(even, grid=grid)), grid.tolist()
        except DivergenceError:
            return

    def _fd(self, sampler: Sampler) -> float:
        samples = self._problem.samples(sampler, "plain", self._problem.share(20))
        return self._evaluator.fd(self._evaluator.describe(samples), self._evaluator.training)

    def _miss(self, sampler: Sampler) -> Float[np.ndarray, "paths *shape"]:
        return self._standardised(sampler) - self._teacher

    def _standardised(self, sampler: Sampler) -> Float[np.ndarray, "paths *shape"]:
        return self._evaluator.scaling.encode(self._problem.samples(sampler, "grid", self._paths).x)

    @cached_property
    def _teacher(self) -> Float[np.ndarray, "paths *shape"]:
        solver, steps = TEACHER
        return self._standardised(self._problem.plain(solver, time_grid(steps)))
