"""Flows that are already trained: other people's, the user's own, and those of finished runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mmjax.data.classes import ClassList
from mmjax.data.units import Units
from mmjax.errors import UserError, explaining
from mmjax.experiment.config.loading import complete
from mmjax.experiment.correctors import class_count
from mmjax.experiment.networks import build_net
from mmjax.experiment.workdir import CONFIG, IMPORTED, finished_results, stage_inputs
from mmjax.fields import Field, field_arguments
from mmjax.fitting.training import trained_weights
from mmjax.pretrained.diffusers import read_diffusers
from mmjax.pretrained.imported import ImportedFlow
from mmjax.pretrained.own import FUNCTION_NAME, OwnFlow, same_outputs
from mmjax.pretrained.torchcfm import RELEASED, read_torchcfm
from mmjax.storage.paths import as_path


class Frozen(NamedTuple):
    """A flow, and the units, config and names of its run if it comes from one."""

    flow: ImportedFlow | OwnFlow
    units: Units | None = None
    config: ConfigDict | None = None
    columns: Sequence[str] = ()
    class_names: Sequence[str] = ()


def load_flow(
    source: str | Path,
    *,
    ema: bool = True,
    heads: int = 0,
    head_channels: int = 0,
    mixed_precision: bool = False,
) -> Field:
    """Returns a trained model as `velocity(t, x)`, from noise at t = 0 to NHWC images in [-1, 1].

    A class-conditional one is `velocity(t, x, classes)`.

    Args:
        source: A torchcfm checkpoint, or the name of a released one; a diffusers model's folder
            or hub name; a workdir; or `module:function`.
        ema: For torchcfm: use the averaged weights.
        heads: For torchcfm: `num_heads`, which the tensors don't show.
        head_channels: For torchcfm: `num_head_channels`. Neither is needed for a checkpoint of
            its CIFAR-10 script.
        mixed_precision: Runs a UNet in bfloat16, on TPUs and on NVIDIA GPUs from Ampere on.
    """
    frozen = find_flow(str(source), ema=ema, heads=heads, head_channels=head_channels)
    return frozen.flow.velocity(mixed_precision)


def find_flow(name: str, *, ema: bool, heads: int, head_channels: int) -> Frozen:
    path = as_path(name)
    with explaining(f"Cannot load the flow {name}"):
        if path.is_file() or name in RELEASED:
            return Frozen(read_torchcfm(name, ema=ema, heads=heads, head_channels=head_channels))
        if not ema or heads or head_channels:
            raise UserError("it is not a file, and ema and heads are for a torchcfm checkpoint.")
        if FUNCTION_NAME.fullmatch(name) and not path.exists():
            return Frozen(OwnFlow.load(name))
        if (path / "format.json").exists() and (path / CONFIG).exists():
            return flow_of_run(path, finished_results(path))
        return Frozen(read_diffusers(name))


def flow_of_run(workdir: Path, results: dict[str, Any]) -> Frozen:
    config, units = complete(results["config"]), Units.from_record(results["units"])
    if config.method == "swf":
        raise UserError("it holds a sliced flow, which has no velocity. Open it with mmjax.load.")
    folder = workdir / "stages" / results["networks"]["flow"]
    classes = stored_classes(results)
    names = classes.names(results.get("label_names", ())) if classes else ()
    of_run = units, config, results.get("columns", ()), names
    if not config.flow.pretrained:
        net = build_net(config.flow, class_count(config, "flow", classes))
        kind = results["rows"][0]["flow"]
        weights = trained_weights(net, field_arguments(units.shape), folder)
        return Frozen(ImportedFlow(kind, net, weights, units.shape), *of_run)
    inputs = stage_inputs(folder)
    if "function" not in inputs:
        return Frozen(ImportedFlow.load(folder / IMPORTED), *of_run)

    name = inputs["function"]
    with explaining(f"Cannot load this run's flow, {name}"):
        _refuse_code_in(workdir, name)
        flow = OwnFlow.load(name)
        if not same_outputs(
            flow.probe(units.shape, probed_classes(config, classes)), inputs["probe"]
        ):
            raise UserError(
                "it no longer gives the outputs that the run was fitted to. "
                "Restore it, or run again."
            )
    return Frozen(flow, *of_run)


def stored_classes(results: dict[str, Any]) -> ClassList | None:
    return ClassList(**results["classes"]) if "classes" in results else None


def probed_classes(config: ConfigDict, classes: ClassList | None) -> np.ndarray | None:
    """Returns the classes that a user's own flow is given when it is checked."""
    count = class_count(config, "flow", classes)
    return np.arange(count, dtype=np.int32) if count else None


def _refuse_code_in(workdir: Path, function: str) -> None:
    """A workdir may be a stranger's, so it can name the user's modules but not bring its own."""
    parts = function.partition(":")[0].split(".")
    for module in (Path(*parts[: n + 1]) for n in range(len(parts))):
        for file in (module.with_suffix(".py"), module / "__init__.py"):
            if file.exists() and file.resolve().is_relative_to(workdir.resolve()):
                raise UserError(f"{file} is in the workdir, whose code is never run. Move it out.")
