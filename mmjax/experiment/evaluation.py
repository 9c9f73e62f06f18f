"""The evaluation stage: one row a sampler, each corrected one beside its best plain rival."""

import logging
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
from ml_collections import ConfigDict

from mmjax.data.dataset import Dataset, Subset
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.correctors import design_of
from mmjax.experiment.judge import Judge
from mmjax.experiment.schedules import Schedules
from mmjax.experiment.workdir import stage
from mmjax.fitting.bulk import DivergenceError, draw_examples, sample_batches
from mmjax.fitting.trials import Plan, with_plan
from mmjax.flows.integrate import time_grid
from mmjax.flows.solvers import FixedStep, get_solver
from mmjax.sampling.sampler import Sampler
from mmjax.storage.files import read_record, write_record
from mmjax.storage.samples import read_npz, write_npz

Row: TypeAlias = dict[str, Any]

_log = logging.getLogger(__name__)


class Candidate(NamedTuple):
    solver: str
    steps: int
    plan: Plan = ()


def evaluate(
    run: Context, flow: Trained, correctors: Mapping[str, Trained], schedules: Schedules
) -> dict[str, Any]:
    """Returns the measured part of results.json."""
    config, settings = run.config, run.config.evaluation
    reference, real = run.splits.test, run.splits.train
    if settings.reference == "train":
        reference, real = real, reference
    reference = reference.at_most(settings.reference_count or len(reference))
    real = real.at_most(settings.count)
    judge = Judge(reference, run.units)
    bench = _Bench(run, flow, correctors, judge, reference.digest())

    base = Candidate(config.sampler.solver, config.sampler.steps)
    names = {base: _plain_name(base)}
    names |= {base._replace(plan=p): f"{names[base]}+{n}" for n, p in schedules.plans.items()}
    rows = [bench.row(name, candidate) for candidate, name in names.items()]
    budgets = [*(row["cost"] for row in rows), *settings.plain_budgets]
    diverged = []
    for rival in plain_rivals(settings, budgets):
        try:
            rows += [] if rival == base else [bench.row(_plain_name(rival), rival)]
        except DivergenceError:
            _log.warning("%s diverged, and has no row", _plain_name(rival))
            diverged.append(_plain_name(rival))

    plain = [row for row in rows if row["corrector"] is None]
    for row in rows:
        affordable = [rival for rival in plain if rival["cost"] <= row["cost"]]
        best = min(affordable or plain, key=lambda rival: rival["metrics"]["fd"])
        row["baseline"] = best["name"] if row["corrector"] else None
    return {
        "rows": rows,
        "chosen": names[base._replace(plan=schedules.chosen)],
        "real": {"count": len(real), "metrics": judge.metrics(real)},
        "reference": {"split": settings.reference, "count": len(reference)},
        "diverged": diverged,
    }


def plain_rivals(settings: ConfigDict, budgets: list[float]) -> Iterator[Candidate]:
    """Yields each solver with the most steps that each budget allows, or with all up to that."""
    for solver in dict.fromkeys(settings.solvers):
        method = get_solver(solver)
        counts = {1}
        if isinstance(method, FixedStep):
            counts = {int(budget // method.calls_per_step) for budget in budgets}
            counts = set(range(max(counts) + 1)) if settings.every_step_count else counts
        yield from (Candidate(solver, steps) for steps in sorted(counts - {0}))


def _plain_name(candidate: Candidate) -> str:
    adaptive = not isinstance(get_solver(candidate.solver), FixedStep)
    return candidate.solver if adaptive and candidate.steps == 1 else "{}x{}".format(*candidate)


@dataclass(frozen=True)
class _Bench:
    """Draws and measures samplers on the same noise. Each row is a stage of its own."""

    run: Context
    flow: Trained
    correctors: Mapping[str, Trained]
    judge: Judge
    reference_digest: str

    def row(self, name: str, candidate: Candidate) -> Row:
        run, plan = self.run, candidate.plan
        inputs = candidate._asdict() | {
            "flow": self.flow.folder.name,
            "correctors": [self.correctors[entry.corrector].folder.name for entry in plan],
            "count": run.config.evaluation.count,
            "reference": self.reference_digest,
        }
        folder = stage(run.workdir, "samples", inputs, announce=False)
        record, samples = folder / "measures.json", folder / "samples.npz"
        if not (record.exists() and samples.exists()):
            write_record(record, self._measure(name, candidate, samples))
        return {
            "name": name,
            "flow": "I-CFM" if run.config.flow.coupling == "independent" else "OT-CFM",
            "solver": candidate.solver,
            "steps": candidate.steps,
            "corrector": plan[0].corrector if plan else None,
            "corrections": [entry._asdict() for entry in plan],
            **read_record(record),
            "samples": samples.relative_to(run.workdir).as_posix(),
        }

    def _measure(self, name: str, candidate: Candidate, path: Path) -> dict[str, Any]:
        config, units, count = self.run.config, self.run.units, self.run.config.evaluation.count
        plain = Sampler(self.flow.field, units.shape, time_grid(candidate.steps), candidate.solver)
        fields = {name: corrector.field for name, corrector in self.correctors.items()}
        sampler = with_plan(plain, fields, candidate.plan)
        key = jax.random.key(self.run.seed("evaluation"))
        # Compile before the clock starts.
        next(sample_batches(sampler, key, count, config.batch_size))
        started = time.perf_counter()
        write_npz(path, draw_examples(sampler, units, key, count, config.batch_size, name), count)
        seconds = (time.perf_counter() - started) / count
        calls = sampler.flow_calls
        return {
            "nfe": calls + sum(design_of(config, e.corrector).nfe for e in candidate.plan),
            "cost": round(calls + sampler.correction_cost, 3),
            "seconds": seconds,
            "metrics": self.judge.metrics(Subset.whole(Dataset(read_npz(path)))),
        }
