"""Everything that can be checked before long work begins."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from mmjax.data.classes import ClassList, are_indices
from mmjax.data.splits import Splits
from mmjax.errors import UserError, explaining
from mmjax.evaluation.examples import FEWEST
from mmjax.experiment.config.defaults import NETWORKS
from mmjax.experiment.context import class_count, is_conditional
from mmjax.experiment.correctors import steps_of
from mmjax.experiment.features import check_size
from mmjax.experiment.pretrained import LoadedFlow, fingerprint_classes
from mmjax.experiment.rules import check_values
from mmjax.experiment.search import is_tuned
from mmjax.flows.fingerprint import fingerprint
from mmjax.pretrained.families import UserFlow
from mmjax.sampling.presets import PRESETS
from mmjax.search.improve import check_settings
from mmjax.search.problem import check_counts


def check_config(config: ConfigDict) -> None:
    check_values(config)
    for name in _trained(config):
        _check_network(name, config[name])
    _require(config.evaluation.reference_count != 1, "evaluation.reference_count cannot be 1.")
    _require(bool(config.sliced.windows), "sliced.windows needs a side or more.")
    for key in ("flow.pretrained", "flow.source", "flow.conditional", "studies", "improve.budget"):
        _require(
            not (config.method == "swf" and config[key]), f"{key} is for method=marginal_matching."
        )
    _check_conditions(config)
    _require(
        not config.flow.mixed_precision or config.flow.net.kind != "mlp",
        "flow.mixed_precision is for flow.net.kind=unet.",
    )
    if config.improve.budget:
        _require("guidance" not in config.correctors, "improve can't be run with class guidance.")
        calls = 1 if config.sampler.guidance_scale == 1 else 2
        with explaining("Cannot improve"):
            section = config.improve
            check_settings(calls, section.budget, section.solvers, section.correctors)
            check_counts(section.count, config.batch_size)
    _require(
        config.flow.path != "schrodinger_bridge" or config.flow.path_sigma > 0,
        "flow.path=schrodinger_bridge needs a flow.path_sigma above 0.",
    )
    steps = config.sampler.steps
    for name in config.correctors:
        _require(
            min(steps_of(config, name)) < steps or not config.schedule.parallel,
            f"schedule.parallel has no correction at the last time. Add to {name}.at_steps.",
        )
    for name in config.schedule.presets:
        preset = PRESETS[name]
        _require(
            preset.steps == steps
            and preset.corrector in config.correctors
            and set(preset.entries) <= set(steps_of(config, preset.corrector)),
            f"The preset {name} needs sampler.steps={preset.steps}, and the {preset.corrector} "
            f"corrector at steps {sorted(preset.entries)}. Set those, or change schedule.presets.",
        )


def _check_conditions(config: ConfigDict) -> None:
    flow = config.flow
    for name in {"guidance", "flow_corrector"} & set(config.correctors):
        _require(not flow.conditional, f"The corrector {name} is for an unconditional flow.")
    _require(
        not (flow.source and is_conditional(config, *config.correctors)),
        "A flow that starts from flow.source takes no classes. Fit one for each class.",
    )
    _require(
        config.sampler.guidance_scale == 1 or (flow.conditional and flow.label_dropout > 0),
        "sampler.guidance_scale needs flow.conditional=true, and a flow.label_dropout above 0.",
    )


def check_data(config: ConfigDict, splits: Splits, source: Splits | None) -> None:
    trains_flow = "flow" in _trained(config)
    least = config.flow.batch_size if trains_flow else 2
    _require(
        len(splits.train) >= least and len(splits.test) >= 2,
        f"{config.data.source} gives {len(splits.train)} training and {len(splits.test)} test "
        f"examples, but a run needs {least} and 2. "
        + ("Lower flow.batch_size, or add data." if trains_flow else "Add data."),
    )
    settings = config.evaluation
    reference = settings.reference_count or len(getattr(splits, settings.reference))
    check_size(settings.features, splits.train.example_shape, max(settings.count, reference))
    if config.schedule.features:
        check_size(config.schedule.features, splits.train.example_shape, config.schedule.count)
    _require(
        not config.improve.budget
        or min(len(splits.validation), len(splits.train), len((source or splits).validation))
        >= FEWEST,
        f"improve needs {FEWEST} or more validation examples. Raise data.validation_fraction.",
    )
    if source:
        _check_source(config, splits, source)
    if is_conditional(config, *config.correctors):
        with explaining(f"Cannot use the classes of {config.data.source}"):
            ClassList.of(splits.train).indices(splits.validation)
    if config.method == "swf":
        _check_task(config, splits)
    elif is_tuned(config):
        _require(
            min(len(splits.validation), len((source or splits).validation)) >= 2,
            "Tuning needs at least 2 validation examples. Raise data.validation_fraction, "
            "or set schedule.max_corrections=0.",
        )
    shape = splits.train.example_shape
    if splits.train.dataset.images:
        _require(not config.data.log1p, "data.log1p is for rows and float arrays, not images.")
    else:
        for key in ("data.flip", "classifier.clip_final", "guidance.clip_final"):
            _require(
                not config[key],
                f"{key}={config[key]} is for images, but the data is floats of shape {shape}.",
            )
    for name in _trained(config):
        _require(
            config[name].net.kind != "unet" or len(shape) == 3,
            f"{name}.net.kind=unet is for images and other examples of shape [height, width, "
            f"channels], not {shape}. Use mlp.",
        )


def _check_source(config: ConfigDict, splits: Splits, source: Splits) -> None:
    shapes = source.train.example_shape, splits.train.example_shape
    _require(
        shapes[0] == shapes[1],
        f"flow.source has examples of shape {shapes[0]}, and data.source of {shapes[1]}. "
        "They must be the same.",
    )
    _require(
        source.train.dataset.images == splits.train.dataset.images,
        "Only one of flow.source and data.source was read as images. Set data.images to yes or no.",
    )
    _require(
        min(len(source.train), len(source.test)) >= 2,
        f"{config.flow.source} gives fewer than 2 training or test examples. Add data.",
    )


def check_flow(
    config: ConfigDict, splits: Splits, classes: ClassList | None, loaded: LoadedFlow
) -> None:
    _check_use(config, class_count(config, "flow", classes), loaded)
    shape = splits.train.example_shape
    wanted: tuple[int | None, ...]
    if loaded.units:
        wanted = loaded.units.shape
        _require(
            wanted != shape or loaded.units.images == splits.train.dataset.images,
            f"{config.flow.pretrained} makes {'images' if loaded.units.images else 'floats'}, but "
            f"{config.data.source} was not read as such. Set data.images as in that run.",
        )
    elif isinstance(loaded.flow, UserFlow):
        wanted, flow = shape, loaded.flow.field
        state_shape = np.shape(flow.encode(np.zeros((1, *shape), np.float32)))[1:]
        with explaining(f"Cannot use the flow {config.flow.pretrained}"):
            fingerprint(flow, state_shape, fingerprint_classes(config, classes))
    else:
        wanted = loaded.flow.shape
    _require(
        len(wanted) == len(shape)
        and all(w in (s, None) for w, s in zip(wanted, shape, strict=True)),
        f"{config.flow.pretrained} makes examples of shape {str(wanted).replace('None', 'any')}, "
        f"but {config.data.source} has {shape}. Give the data that it was trained on.",
    )


def check_meaning(
    config: ConfigDict, columns: Sequence[str], class_names: Sequence[str], loaded: LoadedFlow
) -> None:
    """Checks that columns and classes stand for what they did in the run that a flow is from."""
    sides = {"columns": (loaded.columns, columns)}
    if config.flow.conditional:
        sides["classes"] = loaded.class_names, class_names
    for what, (then, now) in sides.items():
        _require(
            are_indices(then) or are_indices(now) or list(then) == list(now),
            f"{config.flow.pretrained} knows the {what} {list(then)!r:.200}, but "
            f"{config.data.source} has {list(now)!r:.200}. Give them those names, in that order.",
        )
    _require(
        not loaded.units or loaded.units.log1p or not config.data.log1p,
        f"{config.flow.pretrained} was trained without data.log1p. Turn it off.",
    )


def _check_use(config: ConfigDict, classes: int, loaded: LoadedFlow) -> None:
    """Checks that a pretrained flow is started and conditioned as it was trained to be."""
    name, earlier = config.flow.pretrained, loaded.config
    if earlier:
        _require(
            bool(config.flow.source) == bool(earlier.flow.source),
            f"{name} starts from {earlier.flow.source or 'noise'}. Set flow.source to match.",
        )
    if isinstance(loaded.flow, UserFlow):
        return
    known = loaded.flow.net.classes
    _require(
        known == classes,
        f"{name} knows {known or 'no'} classes, and this run has {classes or 'none'}. "
        f"Set flow.conditional={str(bool(known)).lower()}, with the data that it was trained on.",
    )
    knows_no_class = earlier and not earlier.flow.pretrained and earlier.flow.label_dropout
    _require(
        config.sampler.guidance_scale == 1 or bool(knows_no_class),
        f"{name} was not trained with labels dropped, so sampler.guidance_scale must be 1.",
    )


def _trained(config: ConfigDict) -> tuple[str, ...]:
    """Returns the sections of the networks that this run trains."""
    used = config.correctors if config.flow.pretrained else ("flow", *config.correctors)
    return () if config.method == "swf" else tuple(name for name in used if name in NETWORKS)


def _check_task(config: ConfigDict, splits: Splits) -> None:
    labels = splits.train.dataset.labels
    _require(config.swf.examples != 1, "swf.examples cannot be 1.")
    _require(
        config.swf.task != "classes" or (labels is not None and labels.ndim == 1),
        f"swf.task=classes needs a label for each example, and {config.data.source} has none.",
    )
    _require(
        config.swf.task != "inpainting"
        or (splits.train.dataset.images and len(splits.validation) > 0),
        "swf.task=inpainting needs images, and a data.validation_fraction of them to inpaint.",
    )


def _check_network(name: str, section: ConfigDict) -> None:
    net = section.net
    if net.kind == "unet":
        levels = len(net.multipliers)
        _require(
            all(level < levels for level in (0, *net.attention_levels)),
            f"{name}.net.multipliers needs an entry for each level, attention_levels included.",
        )
        _require(
            net.width % net.groups == 0 and net.width > net.groups,
            f"{name}.net.groups must divide net.width into groups of 2 or more channels.",
        )
        widths = [net.width * net.multipliers[level] for level in (*net.attention_levels, -1)]
        _require(
            all(width % net.head_channels == 0 for width in widths),
            f"{name}.net.head_channels must divide the channels that attention reads: {widths}.",
        )


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)
