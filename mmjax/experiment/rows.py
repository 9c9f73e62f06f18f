"""A run's rows: each corrected sampler beside the best plain one of no greater cost."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from ml_collections import ConfigDict

from mmjax.data.calibration import Calibration
from mmjax.experiment.context import Context, Starts, Trained, base_spec
from mmjax.experiment.metrics import SampleMetrics, stored_row
from mmjax.experiment.search import IMPROVED, Outcome
from mmjax.experiment.tables import MOST_ROWS, with_conditions
from mmjax.experiment.workdir import in_use
from mmjax.flows.flow import as_flow
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.baselines import most_steps
from mmjax.solvers import get_solver, solver_names
from mmjax.storage.samples import write_npz
from mmjax.training.batching import DivergenceError, draw_examples, sample_batches

type Row = dict[str, Any]

_CALIBRATION_PER_SAMPLE, _MOST_FOR_CALIBRATION = 10, 20_000


def measure_rows(run: Context, flow: Trained, outcome: Outcome) -> dict[str, Any]:
    """Returns the measured part of results.json."""
    config, settings, base = run.config, run.config.evaluation, base_spec(run.config)
    starts = run.starts("test", settings.count)
    measurer = _Rows(run, flow, outcome.correctors, SampleMetrics(run, starts.samples), starts)

    names = {spec: f"{spec.solver_name}+{name}" for name, spec in outcome.corrected.items()}
    rows = [measurer.row(name, spec) for spec, name in ({base: base.solver_name} | names).items()]
    budgets = [*(row["cost"] for row in rows), *settings.plain_budgets]
    uniform, diverged = uniform_samplers(settings, budgets, as_flow(flow.field).nfe), []
    for spec in dict.fromkeys([base, *uniform, *outcome.baselines]):
        try:
            rows += [measurer.row(spec.solver_name, spec)] if spec != base else []
        except DivergenceError:
            diverged.append(spec.solver_name)

    plain = [row for row in rows if row["corrector"] is None]
    for row in rows:
        # What improve leaves of its budget is no reason to give it a weaker baseline.
        allowed = config.improve.budget if row["name"].endswith(f"+{IMPROVED}") else row["cost"]
        affordable = [each for each in plain if each["cost"] <= allowed]
        best = min(affordable or plain, key=lambda each: each["metrics"]["fd"])
        row["baseline"] = best["name"] if row["corrector"] else None
    chosen = names.get(outcome.chosen, outcome.chosen.solver_name)
    return {"rows": rows, "chosen": chosen, **measurer.metrics.summary(), "diverged": diverged}


def uniform_samplers(settings: ConfigDict, budgets: list[float], nfe: int) -> Iterator[SamplerSpec]:
    """Yields each solver with the most steps that each budget allows, or with all up to that.

    An adaptive solver is yielded whatever the budget, since its cost is known only once it runs.
    """
    for solver in solver_names(settings.solvers):
        counts = {most_steps(solver, budget, nfe) for budget in budgets}
        counts = set(range(max(counts) + 1)) if settings.every_step_count else counts
        counts = counts - {0} if get_solver(solver).nfe_per_step else {1}
        yield from (SamplerSpec.of(solver, steps) for steps in sorted(counts))


@dataclass(frozen=True)
class _Rows:
    """Draws every row from the same noise, each in a stage of its own."""

    run: Context
    flow: Trained
    correctors: Mapping[str, Trained]
    metrics: SampleMetrics
    starts: Starts

    def row(self, name: str, spec: SamplerSpec) -> Row:
        inputs = {key: value for key, value in spec.record().items() if key != "corrections"}
        inputs |= {
            "plan": spec.corrections,
            "flow": self.flow.name,
            "correctors": [self.correctors[each.corrector].name for each in spec.corrections],
            "count": self.starts.samples,
        }
        stage = self.run.store.stage("samples", inputs | self.starts.inputs)
        measures, samples = stored_row(stage, partial(self._draw, name, spec))
        corrector = spec.corrections[0].corrector if spec.corrections else None
        corrector = IMPROVED if spec.weights else corrector
        described = {"name": name, "flow": self.flow.kind, **spec.record(), "corrector": corrector}
        return described | measures | self.metrics.of_row(samples, self._asked_labels())

    @property
    def _key(self) -> PRNGKeyArray:
        return jax.random.key(self.run.seed("evaluation"))

    def _asked_labels(self) -> np.ndarray | None:
        asked = self.starts.source.cond(self._key, self.starts.samples)
        return np.array(self.run.classes.labels)[asked] if self.run.classes else None

    def _draw(self, name: str, spec: SamplerSpec, path: Path) -> dict[str, Any]:
        config, units, count, key = self.run.config, self.run.units, self.starts.samples, self._key
        sampler = self.run.sampler(spec, self.flow, self.starts.source, self.correctors)
        # Compile before the clock starts.
        next(sample_batches(draw := partial(sampler.draw, key), count, config.batch_size))
        units = replace(units, calibration=self._calibration(sampler))
        started = time.perf_counter()
        batches = draw_examples(draw, units, count, config.batch_size, name)
        if units.table and (given := units.table.given):
            conditions = units.table.decode(np.asarray(sampler.source.cond(key, count)), given)
            batches = with_conditions(batches, units.table, conditions)
        categories = self.run.names.get("categories", ()) if units.table else None
        write_npz(path, batches, count, categories=categories)
        seconds, nfe = (time.perf_counter() - started) / count, sampler.flow_nfe
        # The paper counts nothing for a correction that runs beside the flow.
        counted = () if spec.parallel else spec.corrections
        methods = (self.correctors[each.corrector].field.method for each in counted)
        return {
            "nfe": nfe + sum(method.nfe(sampler.flow) for method in methods),
            "cost": round(nfe + sampler.correction_cost, 3),
            "seconds": seconds,
        } | in_use(calibration=units.calibration and units.calibration._asdict())

    def _calibration(self, sampler: Sampler) -> Calibration | None:
        run, table = self.run, self.run.units.table
        # Its sampling noise would distort a narrow posterior.
        if not table or table.given:
            return None
        draw = partial(sampler.draw, jax.random.key(run.seed("calibration")))
        count = min(_CALIBRATION_PER_SAMPLE * self.starts.samples, _MOST_FOR_CALIBRATION)
        samples = np.concatenate(list(sample_batches(draw, count, run.config.batch_size)))
        return Calibration.fit(table, samples, run.examples(run.splits.train, MOST_ROWS).x)
