"""Samplers by description: what a run compares, reports and saves."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ml_collections import ConfigDict

from mmjax.fields import Field
from mmjax.fitting.trials import Plan, with_plan
from mmjax.flows.integrate import time_grid
from mmjax.flows.solvers import FixedStep, get_solver
from mmjax.sampling.sampler import Sampler


class Candidate(NamedTuple):
    solver: str
    steps: int
    plan: Plan = ()

    @property
    def plain_name(self) -> str:
        whole = self.steps == 1 and not isinstance(get_solver(self.solver), FixedStep)
        return self.solver if whole else f"{self.solver}x{self.steps}"

    def sampler(
        self, velocity: Field, shape: tuple[int, ...], correctors: Mapping[str, Field] = {}
    ) -> Sampler:
        plain = Sampler(velocity, shape, time_grid(self.steps), self.solver)
        return with_plan(plain, correctors, self.plan)


def base_candidate(config: ConfigDict) -> Candidate:
    """Returns the plain sampler that the correctors are fitted for."""
    return Candidate(config.sampler.solver, config.sampler.steps)


def plain_rivals(settings: ConfigDict, budgets: list[float]) -> Iterator[Candidate]:
    """Yields each solver with the most steps that each budget allows, or with all up to that.

    An adaptive solver is yielded whatever the budget, since its cost is known only once it runs.
    """
    for solver in dict.fromkeys(settings.solvers):
        method = get_solver(solver)
        counts = {1}
        if isinstance(method, FixedStep):
            counts = {int(budget // method.calls_per_step) for budget in budgets}
            counts = set(range(max(counts) + 1)) if settings.every_step_count else counts
        yield from (Candidate(solver, steps) for steps in sorted(counts - {0}))
