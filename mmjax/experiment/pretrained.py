"""Flows that are already trained: other people's, the user's own, and those of finished runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mmjax.data.classes import ClassList
from mmjax.data.units import Units
from mmjax.errors import UserError, explaining
from mmjax.experiment.config.loading import complete
from mmjax.experiment.context import class_count
from mmjax.experiment.workdir import CONFIG, IMPORTED, RESULTS, finished_results, in_use
from mmjax.fields import Field, field_arguments
from mmjax.flows.fingerprint import fingerprint, same_fingerprint
from mmjax.nets import build_network
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet
from mmjax.pretrained.families import FUNCTION_NAME, UserFlow, is_checkpoint, read_model
from mmjax.pretrained.network import NetworkFlow
from mmjax.pretrained.pipelines import needs_pytorch, read_pipeline, with_channels_last
from mmjax.pretrained.torchcfm import read_torchcfm
from mmjax.storage.paths import as_path
from mmjax.storage.store import Store
from mmjax.training.loop import trained_weights


class LoadedFlow(NamedTuple):
    """A flow, and the units, config and names of its run if it comes from one."""

    flow: NetworkFlow | UserFlow
    units: Units | None = None
    config: ConfigDict | None = None
    columns: Sequence[str] = ()
    class_names: Sequence[str] = ()
    categories: Sequence[Sequence[str]] = ()


def load_flow(
    source: str | Path,
    *,
    ema: bool = True,
    heads: int = 0,
    head_channels: int = 0,
    mixed_precision: bool = False,
) -> Field:
    """Loads a pretrained model as a flow.

    Args:
        source: A torchcfm checkpoint, or the name of a released one; a diffusers model's folder
            or hub name; a workdir that holds its flow; `module:function`; or a name that
            another of the `MODEL_FAMILIES` knows.
        ema: For torchcfm: use the averaged weights.
        heads: For torchcfm: `num_heads`, which the tensors don't show.
        head_channels: For torchcfm: `num_head_channels`. One of the two is needed, except for
            its released checkpoints.
        mixed_precision: Runs a UNet in bfloat16, on TPUs and on NVIDIA GPUs from Ampere on.

    Returns:
        `velocity(t, x)`, from noise at t = 0 to data at t = 1. Images are
        [batch, height, width, channels] in [-1, 1]. A pipeline in PyTorch works on its own
        latents, with channels first. A class-conditional model is `velocity(t, x, classes)`.

    Example:
        >>> velocity = mmjax.load_flow("google/ddpm-cifar10-32")  # doctest: +SKIP
    """
    loaded = find_flow(str(source), ema=ema, heads=heads, head_channels=head_channels)
    return loaded.flow.velocity(mixed_precision)


def find_flow(
    name: str,
    given: Field | str | None = None,
    *,
    ema: bool,
    heads: int,
    head_channels: int,
    pipeline: Mapping[str, Any] = {},
) -> LoadedFlow:
    """Opens the flow called `name`. `given` is the user's own flow, where `name` stands for one."""
    path = as_path(name)
    with explaining(f"Cannot load the flow {name}"):
        has_options = not ema or heads or head_channels
        if has_options and not is_checkpoint(name):
            raise UserError("it is not a file, and ema and heads are for a torchcfm checkpoint.")
        if names_function(name):
            flow = UserFlow.load(name) if given is None else UserFlow.given(given)
            return LoadedFlow(_for_runs(name, flow))
        has_run = (path / CONFIG).exists() or (path / RESULTS).exists()
        if has_run and (path / "format.json").exists():
            return flow_of_run(path, finished_results(path), given)
        if given not in (None, name):
            raise needless_flow(name)
        if has_options:
            network = read_torchcfm(name, ema=ema, heads=heads, head_channels=head_channels)
            return LoadedFlow(network)
        model = _read_model(name, pipeline)
        return LoadedFlow(_for_runs(name, model) if isinstance(model, UserFlow) else model)


def _read_model(name: str, pipeline: Mapping[str, Any]) -> NetworkFlow | UserFlow:
    """Any `pipeline` setting that is in use makes it a diffusers pipeline in PyTorch."""
    if not (options := in_use(**pipeline)):
        return read_model(name)
    options.pop("pytorch", None)
    return UserFlow(name, read_pipeline(name, **options))


def _for_runs(name: str, flow: UserFlow) -> UserFlow:
    return UserFlow(name, with_channels_last(flow.field))


def runs_code(config: ConfigDict) -> bool:
    """Whether loading the config's flow imports a function, or builds a pipeline in PyTorch."""
    name = config.flow.pretrained
    if not name or is_checkpoint(name) or (as_path(name) / "format.json").exists():
        return False
    with explaining(f"Cannot load the flow {name}"):
        return names_function(name) or bool(in_use(**config.pipeline)) or needs_pytorch(name)


def names_function(name: str) -> bool:
    """Whether a flow called `name` is code to import, not a file to read."""
    return bool(FUNCTION_NAME.fullmatch(name)) and not as_path(name).exists()


def missing_flow(name: str) -> UserError:
    return UserError(
        f"The run's flow is code, which it calls {name!r:.100}, and a workdir never chooses code "
        "to run. Pass it again: --flow=module:function or --flow=MODEL to a command, flow= to its "
        "Python function, or mmjax.load(workdir, velocity)."
    )


def needless_flow(holder: str | Path) -> UserError:
    return UserError(f"{holder} has a flow of its own, so it takes no --flow or velocity.")


def flow_of_run(
    workdir: Path,
    results: dict[str, Any],
    given: Field | str | None = None,
    check_flow: bool = True,
) -> LoadedFlow:
    """Opens a finished run's flow. One that is a function must be `given` by the user again."""
    config, units = complete(results["config"]), Units.from_record(results["units"])
    if config.method == "swf":
        raise UserError("it holds a sliced flow, which has no velocity. Open it with mmjax.load.")
    folder = workdir / "stages" / results["networks"]["flow"]
    classes = stored_classes(results)
    names = classes.names(results.get("label_names", ())) if classes else ()
    of_run = units, config, results.get("columns", ()), names, results.get("categories", ())
    inputs = Store(folder).inputs if config.flow.pretrained else {}
    if "function" in inputs:
        if given is None:
            raise missing_flow(inputs["function"])
        if isinstance(given, str) and not FUNCTION_NAME.fullmatch(given):
            with explaining(f"Cannot load the flow {given}"):
                given = _read_model(given, config.pipeline).velocity()
        flow, cond = UserFlow.given(given), fingerprint_classes(config, classes)
        flow, shape = _for_runs(flow.kind, flow), state_shape(results)
        if check_flow and not same_fingerprint(
            fingerprint(flow.field, shape, cond), inputs["probe"]
        ):
            raise UserError(
                f"The flow from {flow.kind} no longer gives the outputs that {workdir} was fitted "
                "to, or is another one. Restore it, or run again."
            )
        return LoadedFlow(replace(flow, kind=inputs["function"]), *of_run)
    if given is not None:
        raise needless_flow(workdir)
    if config.flow.pretrained:
        return LoadedFlow(NetworkFlow.load(folder / IMPORTED), *of_run)
    net, shape = stored_network(config, results), units.encoded_shape
    weights = trained_weights(net, field_arguments(shape), folder)
    return LoadedFlow(NetworkFlow(results["rows"][0]["flow"], net, weights, shape), *of_run)


def stored_network(config: ConfigDict, results: dict[str, Any]) -> MLP | UNet:
    """Returns the network of a flow that a finished run trained."""
    classes = class_count(config, "flow", stored_classes(results))
    conditions = Units.from_record(results["units"]).condition_width
    return build_network(config.flow.net, classes, conditions)


def state_shape(results: dict[str, Any]) -> tuple[int, ...]:
    """Returns the shape of one `x` that a finished run's velocity takes."""
    return tuple(results.get("latent_shape", Units.from_record(results["units"]).encoded_shape))


def stored_classes(results: dict[str, Any]) -> ClassList | None:
    return ClassList(**results["classes"]) if "classes" in results else None


def fingerprint_classes(config: ConfigDict, classes: ClassList | None) -> np.ndarray | None:
    """Returns the classes that a user's own flow is given when it is checked."""
    count = class_count(config, "flow", classes)
    return np.arange(count, dtype=np.int32) if count else None
