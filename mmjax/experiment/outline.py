"""What a run says first: what it read, what it will do, and the time and disk space for that."""

import logging
import math
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict
from tqdm import tqdm

from mmjax.errors import UserError
from mmjax.experiment.config.defaults import NETWORKS
from mmjax.experiment.context import Context, base_spec
from mmjax.experiment.correctors import needed_marginals, steps_of
from mmjax.experiment.flow import as_sampled, flow_name
from mmjax.experiment.marginals import marginal_inputs, store_inputs
from mmjax.experiment.pretrained import fingerprint_classes
from mmjax.experiment.search import is_tuned
from mmjax.experiment.tables import describe_columns
from mmjax.flows.flow import as_flow
from mmjax.nets import build_network
from mmjax.pretrained.families import UserFlow
from mmjax.pretrained.network import NetworkFlow
from mmjax.processes import by_leader
from mmjax.sampling.cost import count_flops, flops_per_nfe
from mmjax.solvers import get_solver, solver_names
from mmjax.storage.marginal_store import filled_paths
from mmjax.storage.paths import in_bucket
from mmjax.training.loop import steps_done

# Typical speeds, for the estimate of a run's time.
_FLOPS_PER_CORE, _FLOPS_PER_ACCELERATOR = 4e10, 3e13
_SECONDS_PER_STEP, _SECONDS_TO_COMPILE, _SECONDS_PER_ROW = 1e-3, 10, 1
_FEATURE_FLOPS = {"inception": 1.1e10, "dinov2": 1.2e10}
# Per sample: the samplers that tuning solves, and the solves in all of `improve`.
_TUNING_SOLVES, _IMPROVE_SOLVES = 15, 3
_ADAPTIVE_NFE = 100

_log = logging.getLogger(__name__)


def describe_data(run: Context) -> None:
    train, validation, test = run.splits
    _log.info(
        "Read %s: %s training, %s validation and %s test %s of shape %s%s.",
        run.config.data.source,
        *(f"{len(part):,}" for part in (train, validation, test)),
        "images" if run.units.images else "rows" if len(run.units.shape) == 1 else "float arrays",
        train.example_shape,
        f", in {len(run.classes.labels)} classes" if run.classes else "",
    )
    if run.units.table:
        describe_columns(run.units.table, run.names.get("columns", ()))


def announce(run: Context, model: NetworkFlow | UserFlow | None, folder: Path) -> None:
    """Lists the work, each part with an estimate of its time from its FLOPs."""
    config, settings, flow = run.config, run.config.evaluation, flow_name(run.config, folder)
    if model:
        velocity = as_flow(as_sampled(config, model))
        cond = run.units.conditions(run.splits.train[:1])
        cond = fingerprint_classes(config, run.classes) if cond is None else cond
        call = velocity.nfe * flops_per_nfe(velocity, run.shape, cond)
    else:
        call = _network_flops(run, config.flow)
    base = base_spec(config)
    solve = call * (base.steps * (get_solver(base.solver).nfe_per_step or 0) or _ADAPTIVE_NFE)
    features = _FEATURE_FLOPS.get(run.tuning_features.protocol["features"], 0)

    work = {}
    if not model and (left := config.flow.train_steps - steps_done(folder)):
        seconds = _seconds(3 * call * config.flow.batch_size * left) + left * _SECONDS_PER_STEP
        work[f"train the flow for {left:,} steps"] = seconds
    for name in config.correctors:
        if sides := needed_marginals(run, flow, name):
            steps = steps_of(config, name)
            solved = (side for side in sides if side == "forward" or steps[0] < base.steps)
            paths = sum(marginal_inputs(run, flow, side, steps)["count"] for side in solved)
            seconds = _training_seconds(run, config[name]) if name in NETWORKS else 0
            work[f"fit the corrector {name}"] = seconds + _seconds(paths * solve)
    if config.improve.budget:
        flops = _IMPROVE_SOLVES * config.improve.count * (config.improve.budget * call + features)
        work[f"search for the best sampler within {config.improve.budget:g} NFE"] = _seconds(flops)
    if is_tuned(config):
        flops = _TUNING_SOLVES * config.schedule.count * (solve + features)
        work["tune the correctors' schedules"] = _seconds(flops)
    rows = 1 + 2 * len(config.correctors) + len(config.schedule.presets)
    rows += len(solver_names(settings.solvers)) * (2 if settings.every_step_count else 1)
    flops = rows * settings.count * (solve + _FEATURE_FLOPS.get(settings.features, 0))
    seconds = _seconds(flops) + rows * _SECONDS_PER_ROW
    work[f"measure each sampler on {settings.count:,} samples"] = seconds
    lines = [f"  {what} ({_duration(seconds)})" for what, seconds in work.items()]
    lines += [f"  repeat some of that for the study {name}" for name in config.studies]
    _log.info("This run will:\n%s", "\n".join(lines))
    _log.info("Expect roughly %s. Finished stages are reused.", _duration(sum(work.values())))


def check_space(run: Context, points: Iterable[Context], flow: str) -> None:
    """`points` are those of the run's studies, and `flow` is its flow's name."""
    needed = 4 * math.prod(run.shape) * _missing_states([run, *points], flow)
    if not needed:
        return
    _log.info("The marginals that are still to be solved will take %s.", _size(needed))
    if in_bucket(run.workdir):
        return
    if needed > (free := by_leader(lambda: shutil.disk_usage(run.workdir).free)):
        raise UserError(
            f"The marginals need {_size(needed)}, and {run.workdir} has {_size(free)} free. "
            "Use another workdir, set marginals.interpolate=true to store only the two ends of "
            "each backward path, or lower marginals.backward_count or the correctors' at_steps."
        )


def _missing_states(runs: list[Context], flow: str) -> int:
    planned: dict[str, list[dict[str, Any]]] = {"backward": [], "forward": []}
    missing = 0
    for run in runs:
        for name in run.config.correctors:
            for side in needed_marginals(run, flow, name):
                steps = steps_of(run.config, name)
                inputs = store_inputs(run, flow, side, steps, planned[side])
                if inputs not in planned[side]:
                    planned[side].append(inputs)
                    filled = filled_paths(run.store.find(side, inputs).folder)
                    missing += len(inputs["at_steps"]) * (inputs["count"] - filled)
    return missing


def _training_seconds(run: Context, section: ConfigDict) -> float:
    # A classifier sees two marginals, and each attack step and loss term is another gradient.
    passes = 3 * (2 * (3 + section.pgd_steps) if "pgd_steps" in section else 1)
    flops = passes * _network_flops(run, section) * section.batch_size * section.train_steps
    return _seconds(flops) + section.train_steps * _SECONDS_PER_STEP


def _network_flops(run: Context, section: ConfigDict) -> int:
    apply = build_network(section.net).init_with_output
    return count_flops(lambda t, x: apply(jax.random.key(0), t, x)[0], run.shape)


def _seconds(flops: float) -> float:
    on_cpus = _FLOPS_PER_CORE * (os.cpu_count() or 1) * jax.process_count()
    on_accelerators = _FLOPS_PER_ACCELERATOR * jax.device_count()
    speed = on_cpus if jax.default_backend() == "cpu" else on_accelerators
    return _SECONDS_TO_COMPILE + flops / speed


def _duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3_600, "minutes": 60}
    unit = next((unit for unit, size in units.items() if seconds >= 1.5 * size), "seconds")
    return f"{float(f'{seconds / units.get(unit, 1):.1g}'):,.0f} {unit}"


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
