"""The disk space that a run's marginals need, stated and checked before it starts."""

import logging
import math
import shutil
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from mmjax.errors import UserError
from mmjax.experiment.context import Context
from mmjax.experiment.correctors import CORRECTORS, class_count
from mmjax.experiment.marginals import corrected_steps, store_inputs
from mmjax.experiment.workdir import stage_folder
from mmjax.processes import by_leader
from mmjax.storage.marginal_store import filled_paths
from mmjax.storage.paths import in_bucket

_log = logging.getLogger(__name__)


def check_space(run: Context, points: Iterable[Context], flow: str) -> None:
    """`points` are those of the run's studies, and `flow` is its flow's name."""
    needed = 4 * math.prod(run.units.shape) * _missing_states([run, *points], flow)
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
            classes = class_count(run.config, name, run.classes)
            for side in CORRECTORS[name].needs(run, flow, name, classes):
                steps = corrected_steps(run.config, name)
                inputs = store_inputs(run, flow, side, steps, planned[side])
                if inputs not in planned[side]:
                    planned[side].append(inputs)
                    filled = filled_paths(stage_folder(run.workdir, side, inputs))
                    missing += len(inputs["at_steps"]) * (inputs["count"] - filled)
    return missing


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B")
