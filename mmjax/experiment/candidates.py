"""Samplers by description: what a run compares, reports and saves."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mmjax.fields import Field, ignoring_cond
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.source import SourceDistribution
from mmjax.search.trials import Entry, Plan, with_plan
from mmjax.solvers import get_solver, solver_names
from mmjax.solvers.integrate import time_grid


class Candidate(NamedTuple):
    """Its grid is even, unless it has `times`."""

    solver: str
    steps: int
    plan: Plan = ()
    parallel: bool = False
    times: tuple[float, ...] = ()

    @property
    def plain_name(self) -> str:
        whole = self.steps == 1 and (get_solver(self.solver).nfe_per_step is None)
        return self.solver if whole else f"{self.solver}x{self.steps}{'-fitted' * bool(self.times)}"

    @classmethod
    def of_row(cls, row: Mapping[str, Any]) -> "Candidate":
        plan = tuple(Entry(**entry) for entry in row["corrections"])
        return cls(
            row["solver"],
            row["steps"],
            plan,
            row.get("parallel", False),
            tuple(row.get("times", ())),
        )

    def sampler(
        self,
        config: ConfigDict,
        velocity: Field,
        shape: tuple[int, ...],
        origin: SourceDistribution,
        correctors: Mapping[str, Field] = {},
    ) -> Sampler:
        fields = given_conditions(config, origin, {"flow": velocity, **correctors})
        grid = time_grid(times=np.array(self.times)) if self.times else time_grid(self.steps)
        plain = Sampler(fields["flow"], shape, grid, self.solver, (), self.parallel, origin)
        return with_plan(plain, fields, self.plan)


def is_conditional(config: ConfigDict, name: str) -> bool:
    """Whether the flow, or the corrector of this `name`, takes a class."""
    return config.flow.conditional or name == "guidance"


def has_classes(config: ConfigDict) -> bool:
    return any(is_conditional(config, name) for name in ("flow", *config.correctors))


def given_conditions(
    config: ConfigDict, origin: SourceDistribution, fields: Mapping[str, Field]
) -> dict[str, Field]:
    """Returns the flow or correctors so that all take the conditions that `origin` has."""
    return {
        name: field
        if origin.conditions is None or is_conditional(config, name)
        else ignoring_cond(field)
        for name, field in fields.items()
    }


def base_candidate(config: ConfigDict) -> Candidate:
    """Returns the plain sampler that the correctors are fitted for."""
    return Candidate(config.sampler.solver, config.sampler.steps)


def plain_rivals(settings: ConfigDict, budgets: list[float]) -> Iterator[Candidate]:
    """Yields each solver with the most steps that each budget allows, or with all up to that.

    An adaptive solver is yielded whatever the budget, since its cost is known only once it runs.
    """
    for solver in solver_names(settings.solvers):
        method = get_solver(solver)
        counts = {1}
        if method.nfe_per_step is not None:
            counts = {int(budget // method.nfe_per_step) for budget in budgets}
            counts = set(range(max(counts) + 1)) if settings.every_step_count else counts
        yield from (Candidate(solver, steps) for steps in sorted(counts - {0}))
