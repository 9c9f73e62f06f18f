"""A workdir, and the stages in it.

A stage's folder is named by a hash of everything that the stage depends on. So work is reused
exactly when that is unchanged, and a changed setting leaves the earlier work where it is.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mmjax.errors import UserError
from mmjax.experiment.config.loading import complete, flatten
from mmjax.storage.files import check_format, locked, name_for, read_record, write_record
from mmjax.storage.paths import absolute, modified

CONFIG, RESULTS, REPORT = "config.json", "results.json", "report.html"
# In the stage of a flow that the run did not train.
IMPORTED = "flow.safetensors"
# In the stage of `improve`.
SAMPLER = "sampler.safetensors"
# In the stage that holds the points which a flow from a data set starts from.
SOURCE = "points.npz"
# Beside the samples of a sliced flow: grids of images for the report.
PREVIEW = "pictures.safetensors"

_log = logging.getLogger(__name__)


@contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Opens `workdir` for one run at a time."""
    if "[" in str(absolute(workdir)):
        raise UserError(
            f"orbax loses checkpoints under a path with [ in it, as {absolute(workdir)} has. "
            "Choose another workdir."
        )
    foreign = [name for name in (CONFIG, RESULTS, REPORT) if (workdir / name).exists()]
    if foreign and not (workdir / "format.json").exists():
        raise UserError(
            f"{workdir} holds a {foreign[0]} that mmjax did not write. Choose another workdir."
        )
    with locked(
        workdir / ".lock", f"Another run is using {workdir}. Wait, or use another workdir."
    ):
        check_format(workdir)
        yield


def stored_config(workdir: Path) -> ConfigDict:
    """Returns the config of the last run that was started in `workdir`."""
    if not (workdir / CONFIG).is_file():
        raise UserError(f"No run has started in {workdir}. Give --config too.")
    # A run that was stored with no diagnosis goes on without one.
    return complete({"diagnosis": {"count": 0}} | read_record(workdir / CONFIG)["config"])


def finished_results(workdir: Path) -> dict[str, Any]:
    if not (workdir / RESULTS).is_file():
        raise UserError(
            f"{workdir} holds no finished run. Check the path, or finish the run with "
            f"`mmjax run --workdir={workdir}`."
        )
    return read_record(workdir / RESULTS)


def stage_folder(workdir: Path, kind: str, inputs: dict[str, Any]) -> Path:
    """Returns the folder of the stage of this `kind` that depends on exactly `inputs`."""
    return workdir / "stages" / f"{kind}-{name_for(inputs)}"


def stage(workdir: Path, kind: str, inputs: dict[str, Any], *, announce: bool = True) -> Path:
    """Begins that stage, or takes it up again."""
    folder = stage_folder(workdir, kind, inputs)
    record = folder / "inputs.json"
    if record.exists():
        read_record(record)
        status = "continuing from earlier work in"
    else:
        status = f"{_changes(workdir, kind, json.loads(json.dumps(inputs)))}starting in"
        write_record(record, {"inputs": inputs})
    if announce:
        _log.info("%s: %s %s", kind, status, folder)
    return folder


def in_use(**settings: Any) -> dict[str, Any]:
    """Returns the settings that are switched on. Stages that were stored without one stay valid."""
    return {name: value for name, value in settings.items() if value}


def stage_inputs(folder: Path) -> dict[str, Any]:
    return read_record(folder / "inputs.json")["inputs"]


def earlier_inputs(workdir: Path, kind: str) -> list[dict[str, Any]]:
    """Returns the inputs of every stage of this `kind`, the newest last."""
    records = sorted(workdir.glob(f"stages/{kind}-*/inputs.json"), key=modified)
    return [stage_inputs(record.parent) for record in records]


def _changes(workdir: Path, kind: str, inputs: dict[str, Any]) -> str:
    if not (earlier := earlier_inputs(workdir, kind)):
        return ""
    before = dict(flatten(earlier[-1]))
    changed = [key for key, value in flatten(inputs) if before.get(key) != value]
    return f"differs from earlier work in {', '.join(changed)}, so "
