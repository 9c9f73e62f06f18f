"""`share`: a copy of a finished run that holds what sampling needs, and none of the user's rows."""

from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mmjax.errors import UserError
from mmjax.experiment.config.loading import complete
from mmjax.experiment.context import class_count
from mmjax.experiment.correctors import stored_params
from mmjax.experiment.pretrained import state_shape, stored_classes, stored_network
from mmjax.experiment.workdir import IMPORTED, RESULTS, SAMPLER, SOURCE, claim, finished_results
from mmjax.fields import field_arguments
from mmjax.search.fitting import CORRECTOR_FILE
from mmjax.search.result import copy_without_data
from mmjax.storage.checkpoints import open_checkpoints
from mmjax.storage.files import write_record
from mmjax.storage.paths import as_path
from mmjax.storage.samples import read_npz, write_npz
from mmjax.storage.store import Store
from mmjax.storage.tensors import read_tensors, write_params, write_tensors
from mmjax.swf.fitting import FLOW
from mmjax.training.loop import trained_weights

# Only files that are named here are copied, so a new kind of file can't leak.
_FITTED_FILES = (IMPORTED, FLOW)
# These point to stages that are not copied.
_LEFT_OUT = ("diagnosis", "studies")


def share(workdir: str | Path, out: str | Path, *, with_data: bool = False) -> None:
    """Writes a folder that `generate`, `invert`, `load` and `load_flow` open as they do `workdir`.

    It has the weights, the fitted corrections, the config and the metrics. It has no marginals,
    samples, images or report, since those hold or show training examples.

    Args:
        workdir: A finished run.
        out: A new or empty folder.
        with_data: Also copy the held-out points that a flow from a data set starts from.

    Returns:
        Nothing.

    Example:
        >>> mmjax.share("runs/digits", "digits-to-share")  # doctest: +SKIP
    """
    workdir, out = as_path(workdir), as_path(out)
    results = finished_results(workdir)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists. Give a new or empty folder.")
    config, networks = complete(results["config"]), results["networks"]
    networks = {kind: name for kind, name in networks.items() if with_data or kind != "source"}
    for name in networks.values():
        if Path(name).name != name or not (workdir / "stages" / name / "inputs.json").is_file():
            raise UserError(f"{workdir} lacks the stage {name}. Run again to make it anew.")
    if config.method == "swf":
        chosen = workdir / "stages" / networks[results["chosen"]]
        if not (chosen / FLOW).exists():
            raise UserError("This flow has no record. Run again with a higher swf.max_record_gb.")

    with claim(out):
        for kind, name in networks.items():
            _copy_stage(kind, workdir / "stages" / name, out / "stages" / name, config, results)
        # Last, so that a copy which was cut short doesn't open.
        kept = {key: value for key, value in results.items() if key not in _LEFT_OUT}
        write_record(out / RESULTS, kept | {"networks": networks})


def _copy_stage(
    kind: str, folder: Path, out: Path, config: ConfigDict, results: dict[str, Any]
) -> None:
    """Each file is read and written anew, which checks it and adds any checksum that it lacks."""
    write_record(out / "inputs.json", {"inputs": Store(folder).inputs})
    for name in (name for name in _FITTED_FILES if (folder / name).exists()):
        write_tensors(out / name, *read_tensors(folder / name))
    classes, shape = class_count(config, kind, stored_classes(results)), state_shape(results)
    if kind == "source":
        points = read_npz(folder / SOURCE)
        write_npz(out / SOURCE, [points], len(points))
    elif kind == "improve":
        copy_without_data(folder / SAMPLER, out / SAMPLER)
    elif kind in config.correctors and config.method != "swf":
        write_params(out / CORRECTOR_FILE, stored_params(config, kind, classes, shape, folder))
    elif (folder / "checkpoints").exists():
        ema = trained_weights(stored_network(config, results), field_arguments(shape), folder)
        with open_checkpoints(out / "checkpoints") as checkpoints:
            checkpoints.save(config.flow.train_steps, {"ema": ema})
