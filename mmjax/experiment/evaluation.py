"""The evaluation stage: one row a sampler, each corrected one beside its best plain rival."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mmjax.experiment.candidates import Candidate, base_candidate, plain_rivals
from mmjax.experiment.context import Context, Starts, Trained
from mmjax.experiment.correctors import CORRECTORS
from mmjax.experiment.improving import IMPROVED
from mmjax.experiment.schedules import Schedules
from mmjax.experiment.scoring import Scorer
from mmjax.experiment.workdir import in_use, stage
from mmjax.flows.flow import as_flow
from mmjax.search.corrections import TRANSPORTS
from mmjax.storage.files import read_record, write_record
from mmjax.storage.samples import write_npz
from mmjax.training.batching import DivergenceError, draw_examples, sample_batches

Row: TypeAlias = dict[str, Any]


def evaluate(
    run: Context, flow: Trained, correctors: Mapping[str, Trained], schedules: Schedules
) -> dict[str, Any]:
    """Returns the measured part of results.json."""
    config, settings = run.config, run.config.evaluation
    starts = run.starts("test", settings.count)
    bench = _Bench(run, flow, correctors, Scorer(run, starts.samples), starts)

    base = base_candidate(config)
    names = {c: f"{c.plain_name}+{name}" for name, c in schedules.corrected.items()}
    rows = [bench.row(name, c) for c, name in ({base: base.plain_name} | names).items()]
    costs = [*(row["cost"] for row in rows), *settings.plain_budgets]
    budgets = [cost / as_flow(flow.field).nfe for cost in costs]
    diverged = []
    for rival in dict.fromkeys(
        [*plain_rivals(settings, budgets), *schedules.rivals, schedules.chosen]
    ):
        if rival == base or rival.plan:
            continue
        try:
            rows.append(bench.row(rival.plain_name, rival))
        except DivergenceError:
            diverged.append(rival.plain_name)

    plain = [row for row in rows if row["corrector"] is None]
    for row in rows:
        # What improve leaves of its budget is no reason to give it a weaker rival.
        allowed = config.improve.budget if row["name"].endswith(f"+{IMPROVED}") else row["cost"]
        affordable = [rival for rival in plain if rival["cost"] <= allowed]
        best = min(affordable or plain, key=lambda rival: rival["metrics"]["fd"])
        row["baseline"] = best["name"] if row["corrector"] else None
    return {
        "rows": rows,
        "chosen": names.get(schedules.chosen, schedules.chosen.plain_name),
        **bench.scorer.summary(),
        "diverged": diverged,
    }


@dataclass(frozen=True)
class _Bench:
    """Draws every row from the same noise, each in a stage of its own."""

    run: Context
    flow: Trained
    correctors: Mapping[str, Trained]
    scorer: Scorer
    starts: Starts

    def row(self, name: str, candidate: Candidate) -> Row:
        run, plan = self.run, candidate.plan
        described = {"solver": candidate.solver, "steps": candidate.steps}
        described |= in_use(parallel=candidate.parallel, times=candidate.times)
        inputs = described | {
            "plan": plan,
            "flow": self.flow.name,
            "correctors": [self.correctors[entry.corrector].name for entry in plan],
            "count": self.starts.samples,
        }
        folder = stage(run.workdir, "samples", inputs | self.starts.inputs, announce=False)
        record, samples = folder / "measures.json", folder / "samples.npz"
        if not (record.exists() and samples.exists()):
            write_record(record, self._draw(name, candidate, samples))
        return {
            "name": name,
            "flow": self.flow.kind,
            **described,
            "corrector": plan[0].corrector if plan else None,
            "corrections": [entry._asdict() for entry in plan],
            **read_record(record),
            **self.scorer.of_row(samples, self._asked_labels()),
        }

    @property
    def _key(self) -> PRNGKeyArray:
        return jax.random.key(self.run.seed("evaluation"))

    def _asked_labels(self) -> np.ndarray | None:
        asked = self.starts.origin.cond(self._key, self.starts.samples)
        return np.array(self.run.classes.labels)[asked] if self.run.classes else None

    def _nfe(self, corrector: str) -> int:
        if corrector in CORRECTORS:
            return CORRECTORS[corrector].nfe(self.run.config[corrector])
        return 0 if corrector in TRANSPORTS else as_flow(self.flow.field).nfe

    def _draw(self, name: str, candidate: Candidate, path: Path) -> dict[str, Any]:
        config, units, count, key = self.run.config, self.run.units, self.starts.samples, self._key
        sampler = self.run.sampler(candidate, self.flow, self.starts.origin, self.correctors)
        # Compile before the clock starts.
        next(sample_batches(draw := partial(sampler.draw, key), count, config.batch_size))
        started = time.perf_counter()
        write_npz(path, draw_examples(draw, units, count, config.batch_size, name), count)
        seconds = (time.perf_counter() - started) / count
        calls = sampler.flow_nfe
        # The paper counts nothing for a correction that runs beside the flow.
        counted = [] if candidate.parallel else [entry.corrector for entry in candidate.plan]
        return {
            "nfe": calls + sum(map(self._nfe, counted)),
            "cost": round(calls + sampler.correction_cost, 3),
            "seconds": seconds,
        }
