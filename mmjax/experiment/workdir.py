"""A workdir: the names of its files, and the lock that lets one run at a time use it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mmjax.errors import UserError
from mmjax.experiment.config.loading import complete
from mmjax.storage.files import check_format, locked, read_record
from mmjax.storage.paths import absolute

CONFIG, RESULTS, REPORT = "config.json", "results.json", "report.html"
# In the stage of a flow that the run did not train.
IMPORTED = "flow.safetensors"
# In the stage of `improve`.
SAMPLER = "sampler.safetensors"
# In the stage that holds the points which a flow from a data set starts from.
SOURCE = "points.npz"
# Beside the samples of a sliced flow: grids of images for the report.
PREVIEW = "pictures.safetensors"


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
    busy = f"Another run is using {workdir}. Wait, or use another workdir."
    with locked(workdir / ".lock", busy):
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


def in_use(**settings: Any) -> dict[str, Any]:
    """Returns the settings that are switched on. Stages that were stored without one stay valid."""
    return {name: value for name, value in settings.items() if value}
