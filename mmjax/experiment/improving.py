"""The stage of `improve`, whose sampler and best plain rival become rows of the run."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mmjax.experiment.candidates import Candidate
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.examples import encoded, tuning_features
from mmjax.experiment.workdir import SAMPLER, in_use, stage
from mmjax.fields import Field
from mmjax.metrics.components import leave_detail
from mmjax.search.corrections import correctors
from mmjax.search.improve import improve
from mmjax.search.improved import load_improved
from mmjax.solvers.integrate import time_grid
from mmjax.solvers.interface import Grid
from mmjax.storage.tensors import digest

# What its row's name ends in.
IMPROVED = "improved"


class Improvement(NamedTuple):
    """`found` is `plain` where no correction helps. A result of format 1 has not been `checked`."""

    found: Candidate
    plain: Candidate
    correctors: dict[str, Trained]
    folder: Path
    summary: dict[str, Any]
    checked: bool


def improve_flow(run: Context, flow: Trained) -> Improvement:
    section, (train, validation, _) = run.config.improve, run.splits
    inputs = section.to_dict() | {
        "flow": flow.name,
        "validation": validation.digest(),
        "features": run.tuning_features.protocol,
    }
    labels = run.classes and digest({"": run.classes.numbers(validation)})
    detail = not tuning_features(run) and leave_detail(run.units.shape)
    folder = stage(run.workdir, "improve", inputs | in_use(labels=labels, detail=detail))

    if not (folder / SAMPLER).exists():
        count, flip = section.count, run.config.data.flip
        (data, cond), held = encoded(run, train, count, flip), encoded(run, validation, count)
        improve(
            flow.field,
            data,
            key=jax.random.key(run.seed("improve")),
            cond=cond,
            source=encoded(run, run.source.train, count, flip).x if run.source else None,
            features=tuning_features(run),
            validation=held if run.classes else held.x,
            workdir=folder,
            batch_size=run.config.batch_size,
            **section,
        ).save(folder / SAMPLER)
    sampler = load_improved(folder / SAMPLER, flow.field)
    fields, findings = correctors(flow.field, sampler.transport), sampler.findings
    scores = {key: getattr(findings, key) for key in ("gain", "error", "helped")}
    return Improvement(
        _candidate(sampler.solver, sampler.grid)._replace(plan=sampler.plan),
        _candidate(findings.solver, np.array(findings.grid)),
        {name: Trained(field, folder, name) for name, field in fields.items()},
        folder,
        scores | {"summary": str(findings)},
        findings.plain.c2st is not None,
    )


def load_correctors(folder: Path, velocity: Field, check_flow: bool) -> dict[str, Field]:
    return correctors(velocity, load_improved(folder / SAMPLER, velocity, check_flow).transport)


def _candidate(solver: str, grid: Grid) -> Candidate:
    steps = len(grid) - 1
    even = np.array_equal(grid, time_grid(steps))
    return Candidate(solver, steps, times=() if even else tuple(grid.tolist()))
