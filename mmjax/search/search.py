"""The one search: a baseline, trials of corrected samplers, and a check of the best against it.

`improve` gives it the default candidates, and a config's run gives it those that the config names.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property
from typing import Any, NamedTuple

from mmjax.correctors.interface import Corrector
from mmjax.evaluation.check import Check, Measured
from mmjax.evaluation.evaluator import Evaluator, Scores
from mmjax.evaluation.examples import Examples
from mmjax.fields import Field
from mmjax.sampling.cost import charged, cost_of
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.baselines import Baselines
from mmjax.search.problem import Problem
from mmjax.search.trials import SharedNoise, Trials
from mmjax.storage.store import Store
from mmjax.training.batching import DivergenceError

# Raise it when the search changes, so that a workdir's earlier search is not resumed.
VERSION = 4
_BACK_OFF = (0.7, 0.5, 0.25)
_SCORED = ("real", "plain", "corrected")
_LOSSES = {"objective": "objective", "kid": "validation KID", "fd": "validation FD"}
_SHOWN = {
    "c2st": "C2ST",
    "marginal": "the largest marginal distance",
    "coverage": "the lowest coverage of a region",
    "precision": "precision",
    "recall": "recall",
}


class Findings(NamedTuple):
    """The baseline and the best corrected sampler, scored against the validation examples.

    Attributes:
        solver: The baseline's solver.
        grid: The baseline's times.
        samples: How many each sampler drew, from the same fresh noise.
        real: The `Scores` of the training examples, which show what is achievable.
        plain: The `Scores` of the baseline.
        corrected: The `Scores` of the returned sampler, or else of the best one that failed the
            check. None if no correction was worth checking.
        error: The standard error of `gain`.
        reason: Why the baseline is returned, if it is.
        gain: By how much the correction lowers the FD, with the FD's small-sample bias removed,
            or else the KID of natural images, or the objective if one was given.
        helped: Whether the correction passed the check, and is returned.

    Example:
        >>> findings = mmjax.improve(velocity, data, key=key, budget=8).findings  # doctest: +SKIP
        >>> print(findings)  # doctest: +SKIP
    """

    solver: str
    grid: list[float]
    samples: int
    real: Scores
    plain: Scores
    corrected: Scores | None = None
    error: float = 0.0
    reason: str = ""
    gain: float = 0.0
    helped: bool = False

    def record(self) -> dict[str, Any]:
        scores = {name: getattr(self, name) for name in _SCORED}
        return self._asdict() | {name: each and each._asdict() for name, each in scores.items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Findings":
        scores: dict[str, Any] = {name: record[name] and Scores(**record[name]) for name in _SCORED}
        return cls(**record | scores)

    def __str__(self) -> str:
        plain, corrected = self.plain, self.corrected
        key, measure = next(each for each in _LOSSES.items() if getattr(plain, each[0]) is not None)
        text = (
            f"The best plain sampler, {self.solver} in {len(self.grid) - 1} steps, has "
            f"{measure} {getattr(plain, key):.3g}, "
            f"and real data has {getattr(self.real, key):.3g}. "
        )
        if not (corrected and self.helped):
            return f"{text}No correction is applied, because {self.reason}."
        *others, last = (
            f"{name} from {getattr(plain, key):.2f} to {getattr(corrected, key):.2f}"
            for key, name in _SHOWN.items()
            if getattr(plain, key) is not None
        )
        verb = "lower" if self.gain >= 0 else "raise"
        change = f"{verb} that by {abs(self.gain):.3g} ± {self.error:.2g}"
        return f"{text}Corrections {change}, and take {', '.join(others)} and {last}."


class Search:
    """Compares samplers of one problem, and resumes from `store`."""

    def __init__(self, problem: Problem, evaluator: Evaluator, store: Store) -> None:
        self.problem, self.evaluator, self.store = problem, evaluator, store
        self.baselines = Baselines(problem, evaluator, store)
        self.correctors: dict[str, Corrector] = {}
        self._fields: dict[str, Field] = {}
        self._costs: dict[str, float] = {}
        self.trial_noise = SharedNoise(problem, self._fields, "trials", problem.counts.trial)
        self._fresh_noise = SharedNoise(problem, self._fields, "check", problem.counts.check)
        self._measured = cache(self._measure)
        self._solver_cost = cache(self._count_solver_cost)

    def add_corrector(self, name: str, corrector: Corrector) -> None:
        """Lets samplers name `corrector`."""
        problem = self.problem
        self.correctors[name], self._fields[name] = corrector, corrector.field
        self._costs[name] = charged(
            cost_of(corrector.field, problem.flow, problem.shape, problem.source.conditions)
        )

    def cost(self, spec: SamplerSpec) -> float:
        corrections = sum(self._costs[each.corrector] for each in spec.corrections)
        return self._solver_cost(spec.with_corrections()) + corrections

    def trials(self, loss: Callable[[Examples], float], on_trial: Callable[[], object]) -> Trials:
        return Trials(self.trial_noise, loss, Store(self.store.folder / "trials"), on_trial)

    def baseline(
        self, solvers: Sequence[str], budget: float, others: Sequence[SamplerSpec] = ()
    ) -> SamplerSpec:
        """Returns the best plain sampler within `budget`, of those solvers and any `others`.

        That is the most accurate one, unless the one that scores best passes the check against it.
        """
        ranked = self.baselines.ranked(solvers, budget, others)
        leader, accurate = self.baselines.leader(ranked), self.baselines.most_accurate(ranked)
        if leader == accurate:
            return leader

        def compare() -> dict[str, bool]:
            return {"passes": self._check.passes(*map(self._measured, (leader, accurate)))}

        inputs = {"leader": leader.record(), "most_accurate": accurate.record()}
        return leader if self.store.record("baseline", compare, inputs)["passes"] else accurate

    def matches_data(self, spec: SamplerSpec) -> bool:
        """Whether no measure tells its samples from real data, so that no gain could be shown."""

        def measure() -> dict[str, bool]:
            return {"looks_real": self._check.matches_data(self._measured(spec))}

        return self.store.record("real", measure, spec.record())["looks_real"]

    def choose(
        self, finalists: Sequence[SamplerSpec], baseline: SamplerSpec, reason: str
    ) -> tuple[SamplerSpec, Findings]:
        """Returns the best finalist that passes the check on fresh noise, or else the baseline.

        The most promising finalist comes first. If there is none, `reason` says why.
        """

        def decide() -> dict[str, Any]:
            chosen, findings = self._choose(finalists, baseline, reason)
            return {"chosen": chosen.record(), "findings": findings.record()}

        inputs = {"baseline": baseline.record(), "finalists": [each.record() for each in finalists]}
        found = self.store.record("check", decide, inputs)
        return SamplerSpec.from_record(found["chosen"]), Findings.from_record(found["findings"])

    def _choose(
        self, finalists: Sequence[SamplerSpec], baseline: SamplerSpec, reason: str
    ) -> tuple[SamplerSpec, Findings]:
        check, plain = self._check, self._measured(baseline)
        measured: dict[SamplerSpec, Measured] = {}
        grid = list(baseline.times)
        findings = Findings(baseline.solver, grid, plain.samples, check.real, plain.scores)
        # A tuned alpha may overshoot in a way that the loss can't see, so smaller ones come last.
        tuned = [spec for spec in finalists if not spec.weights][:1]
        weaker = [_scaled(spec, factor) for spec in tuned for factor in _BACK_OFF]
        for spec in [*finalists, *weaker]:
            if spec in weaker and any(check.passes(each, plain) for each in measured.values()):
                break
            with suppress(DivergenceError):
                measured[spec] = self._measured(spec)
        if not measured:
            return baseline, findings._replace(reason=reason)
        best = list(measured)[check.choose(list(measured.values()), plain) or 0]
        # On a table, the check can't see what a larger corrector has memorised. So the cheapest
        # finalist is preferred, unless the best one passes the check against that too.
        cheapest = min([best, *measured], key=self.cost)
        if (
            not self.evaluator.spatial
            and check.passes(measured[cheapest], plain)
            and not check.passes(measured[best], measured[cheapest])
        ):
            best = cheapest
        gain, objection = check.compare(measured[best], plain)
        return baseline if objection else best, findings._replace(
            corrected=measured[best].scores,
            gain=gain.value,
            error=gain.error,
            helped=not objection,
            reason=objection and f"the best correction fails the check: {objection}",
        )

    @cached_property
    def _check(self) -> Check:
        return Check(self.evaluator)

    def _measure(self, spec: SamplerSpec) -> Measured:
        return self._check.measure(self._fresh_noise.samples(spec))

    def _count_solver_cost(self, spec: SamplerSpec) -> float:
        return spec.build(self.problem.flow, self.problem.shape, self.problem.source).cost


def _scaled(spec: SamplerSpec, factor: float) -> SamplerSpec:
    scaled = (each._replace(alpha=float(f"{factor * each.alpha:.3g}")) for each in spec.corrections)
    return spec.with_corrections(*scaled)
