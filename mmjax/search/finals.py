"""The search's last few samplers, put through the check on noise that it has not seen."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from mmjax.evaluation.check import Check, Measured
from mmjax.evaluation.evaluator import Evaluator
from mmjax.evaluation.examples import Examples
from mmjax.fields import Field
from mmjax.sampling.sampler import Sampler
from mmjax.search.corrections import MARGINALS
from mmjax.search.findings import Findings
from mmjax.search.problem import Problem
from mmjax.search.trials import Entry, Plan, PlanSamples
from mmjax.training.batching import DivergenceError


class Finals:
    def __init__(self, problem: Problem, evaluator: Evaluator) -> None:
        self._problem, self._evaluator, self._count = problem, evaluator, problem.share(5)
        self._measured = cache(self._measure)

    def best_plain(self, leader: Sampler, accurate: Sampler) -> Sampler:
        """The `leader` in FD must pass the check against the most `accurate` solver."""

        def leader_passes() -> bool:
            return self._check.passes(self._measured(leader), self._measured(accurate))

        if leader.solver == accurate.solver and np.array_equal(leader.grid, accurate.grid):
            return leader
        return leader if self._problem.remember("leader", leader_passes) else accurate

    def looks_real(self, plain: Sampler) -> bool:
        return self._problem.remember("real", lambda: self._check.looks_real(self._measured(plain)))

    def best_plan(
        self,
        plain: Sampler,
        base: Sampler,
        fields: Mapping[str, Field],
        plans: Sequence[Plan],
        reason: str,
    ) -> tuple[Plan, Findings]:
        """Returns the corrections of `base` that beat `plain`. `reason` is why `plans` is empty."""

        def decide() -> dict[str, Any]:
            check, baseline = self._check, self._measured(plain)
            grid, count = plain.grid.tolist(), self._count
            findings = Findings(plain.solver, grid, count, check.real, baseline.scores)
            simplest = (Entry(MARGINALS, base.steps, 1.0),)
            tried = [*plans, simplest] if MARGINALS in fields else plans
            if not (measured := self._measure_plans(base, fields, tried)):
                return {"plan": (), "findings": findings._replace(reason=reason).record()}
            chosen = check.choose(list(measured.values()), baseline)
            plan, shown = list(measured.items())[chosen or 0]
            # What a sliced flow learns by heart of a table can't be seen, so it must prove its use.
            simpler = None if self._evaluator.spatial else measured.get(simplest)
            if simpler and check.passes(simpler, baseline) and not check.passes(shown, simpler):
                plan, shown = simplest, simpler
            gain, _, objection = check.compare(shown, baseline)
            findings = findings._replace(
                corrected=shown.scores,
                gain=gain.value,
                error=gain.error,
                helped=not objection,
                reason=objection and f"the best correction fails the check: {objection}",
            )
            return {"plan": () if objection else plan, "findings": findings.record()}

        found = self._problem.remember("findings", decide)
        plan = tuple(Entry(*each) for each in found["plan"])
        return plan, Findings.from_record(found["findings"])

    @cached_property
    def _check(self) -> Check:
        return Check(self._evaluator)

    def _measure(self, sampler: Sampler) -> Measured:
        return self._check.measure(self._problem.samples(sampler, "check", self._count))

    def _measure_plans(
        self, base: Sampler, fields: Mapping[str, Field], plans: Sequence[Plan]
    ) -> dict[Plan, Measured]:
        """Leaves out those that diverge."""
        key, measured = self._problem.key("check"), {}
        draws = PlanSamples(base, fields, key, self._count, self._problem.batch_size)
        for plan in plans:
            try:
                measured[plan] = self._check.measure(Examples(draws.samples(plan), draws.cond))
            except DivergenceError:
                continue
        return measured
