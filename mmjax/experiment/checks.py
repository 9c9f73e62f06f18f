"""Everything that can be checked before long work begins."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from mmjax.data.classes import ClassList, are_indices
from mmjax.data.dataset import Source
from mmjax.data.splits import Splits
from mmjax.errors import UserError, explaining
from mmjax.evaluation.examples import FEWEST
from mmjax.experiment.autoconfig import AUTO
from mmjax.experiment.config.defaults import NETWORKS
from mmjax.experiment.context import class_count, is_conditional
from mmjax.experiment.correctors import steps_of
from mmjax.experiment.features import check_size
from mmjax.experiment.pretrained import LoadedFlow, fingerprint_classes
from mmjax.experiment.rules import check_values
from mmjax.experiment.search import is_tuned
from mmjax.experiment.tables import check_known, column_indices
from mmjax.flows.fingerprint import fingerprint
from mmjax.pretrained.families import UserFlow
from mmjax.sampling.presets import PRESETS
from mmjax.search.improve import check_settings
from mmjax.search.problem import check_counts


def check_config(config: ConfigDict) -> None:
    check_values(config)
    for name in _trained(config):
        if config[name].net.kind == "unet":
            _check_unet(name, config[name].net)
    if config.evaluation.reference_count == 1:
        raise UserError("evaluation.reference_count cannot be 1.")
    if not config.sliced.windows:
        raise UserError("sliced.windows needs a side or more.")
    for key in ("flow.pretrained", "flow.source", "flow.conditional", "studies", "improve.budget"):
        if config.method == "swf" and config[key]:
            raise UserError(f"{key} is for method=marginal_matching.")
    _check_conditions(config)
    if config.flow.mixed_precision and config.flow.net.kind == "mlp":
        raise UserError("flow.mixed_precision is for flow.net.kind=unet.")
    if config.improve.budget:
        if "guidance" in config.correctors:
            raise UserError("improve can't be run with class guidance.")
        calls = 1 if config.sampler.guidance_scale == 1 else 2
        with explaining("Cannot improve"):
            section = config.improve
            check_settings(calls, section.budget, section.solvers, section.correctors)
            check_counts(section.count, config.batch_size)
    if config.flow.path == "schrodinger_bridge" and not config.flow.path_sigma:
        raise UserError("flow.path=schrodinger_bridge needs a flow.path_sigma above 0.")
    steps = config.sampler.steps
    for name in config.correctors:
        if min(steps_of(config, name)) >= steps and config.schedule.parallel:
            raise UserError(
                f"schedule.parallel has no correction at the last time. Add to {name}.at_steps."
            )
    for name in config.schedule.presets:
        preset = PRESETS[name]
        fitted = preset.steps == steps and preset.corrector in config.correctors
        if not (fitted and set(preset.entries) <= set(steps_of(config, preset.corrector))):
            raise UserError(
                f"The preset {name} needs sampler.steps={preset.steps}, and the "
                f"{preset.corrector} corrector at steps {sorted(preset.entries)}. "
                "Set those, or change schedule.presets."
            )


def _check_conditions(config: ConfigDict) -> None:
    flow = config.flow
    for name in {"guidance", "flow_corrector"} & set(config.correctors):
        if flow.conditional:
            raise UserError(f"The corrector {name} is for an unconditional flow.")
    if flow.source and is_conditional(config, *config.correctors):
        raise UserError(
            "A flow that starts from flow.source takes no classes. Fit one for each class."
        )
    if config.data.condition_columns:
        _check_condition_columns(config)
    if config.sampler.guidance_scale != 1 and not (flow.conditional and flow.label_dropout):
        raise UserError(
            "sampler.guidance_scale needs flow.conditional=true, and a flow.label_dropout above 0."
        )


def _check_condition_columns(config: ConfigDict) -> None:
    refused = {
        "method=swf": config.method == "swf",
        "flow.conditional (name that column among them)": config.flow.conditional,
        "data.label_column (name it in data.category_columns)": config.data.label_column,
        "correctors (set improve.correctors)": config.correctors,
        "studies": config.studies,
        # Matching by distance would pair each condition with only a part of the noise.
        "any flow.coupling but independent": config.flow.coupling not in ("independent", AUTO),
    }
    for setting in (setting for setting, is_set in refused.items() if is_set):
        raise UserError(f"data.condition_columns can't be used with {setting}.")


def check_data(config: ConfigDict, splits: Splits, source: Splits | None) -> None:
    train, validation, test = splits
    shape, trains_flow = train.example_shape, "flow" in _trained(config)
    least = config.flow.batch_size if trains_flow else 2
    if len(train) < least or len(test) < 2:
        remedy = "Lower flow.batch_size, or add data." if trains_flow else "Add data."
        raise UserError(
            f"{config.data.source} gives {len(train)} training and {len(test)} test "
            f"examples, but a run needs {least} and 2. {remedy}"
        )
    settings = config.evaluation
    reference = settings.reference_count or len(getattr(splits, settings.reference))
    check_size(settings.features, shape, max(settings.count, reference))
    if config.schedule.features:
        check_size(config.schedule.features, shape, config.schedule.count)
    held_out = min(len(validation), len((source or splits).validation))
    if config.improve.budget and min(held_out, len(train)) < FEWEST:
        raise UserError(
            f"improve needs {FEWEST} or more validation examples. Raise data.validation_fraction."
        )
    if trains_flow and config.flow.validate_every and not len(validation):
        raise UserError("flow.validate_every needs a data.validation_fraction above 0.")
    if source:
        _check_source(config, splits, source)
    if is_conditional(config, *config.correctors):
        with explaining(f"Cannot use the classes of {config.data.source}"):
            ClassList.of(train).indices(validation)
    if config.method == "swf":
        _check_task(config, splits)
    elif is_tuned(config) and held_out < 2:
        raise UserError(
            "Tuning needs at least 2 validation examples. Raise data.validation_fraction, "
            "or set schedule.max_corrections=0."
        )
    if train.dataset.images and config.data.log1p:
        raise UserError("data.log1p is for rows and float arrays, not images.")
    for key in ("data.flip", "classifier.clip_final", "guidance.clip_final"):
        if config[key] and not train.dataset.images:
            raise UserError(f"{key}=True is for images, but the data is floats of shape {shape}.")
    for name in _trained(config):
        if config[name].net.kind == "unet" and len(shape) != 3:
            raise UserError(
                f"{name}.net.kind=unet is for images and other examples of shape [height, width, "
                f"channels], not {shape}. Use mlp."
            )


def _check_source(config: ConfigDict, splits: Splits, source: Splits) -> None:
    if source.train.example_shape != splits.train.example_shape:
        raise UserError(
            f"flow.source has examples of shape {source.train.example_shape}, and data.source of "
            f"{splits.train.example_shape}. They must be the same."
        )
    if source.train.dataset.images != splits.train.dataset.images:
        raise UserError(
            "Only one of flow.source and data.source was read as images. "
            "Set data.images to yes or no."
        )
    if min(len(source.train), len(source.test)) < 2:
        raise UserError(
            f"{config.flow.source} gives fewer than 2 training or test examples. Add data."
        )


def check_flow(
    config: ConfigDict, splits: Splits, classes: ClassList | None, loaded: LoadedFlow
) -> None:
    _check_use(config, class_count(config, "flow", classes), loaded)
    name, shape = config.flow.pretrained, splits.train.example_shape
    wanted: tuple[int | None, ...]
    if loaded.units:
        wanted = loaded.units.shape
        if wanted == shape and loaded.units.images != splits.train.dataset.images:
            raise UserError(
                f"{name} makes {'images' if loaded.units.images else 'floats'}, but "
                f"{config.data.source} was not read as such. Set data.images as in that run."
            )
    elif isinstance(loaded.flow, UserFlow):
        wanted, flow = shape, loaded.flow.field
        state_shape = np.shape(flow.encode(np.zeros((1, *shape), np.float32)))[1:]
        with explaining(f"Cannot use the flow {name}"):
            fingerprint(flow, state_shape, fingerprint_classes(config, classes))
    else:
        wanted = loaded.flow.shape
    sides = zip(wanted, shape, strict=False)
    if len(wanted) != len(shape) or any(side not in (actual, None) for side, actual in sides):
        raise UserError(
            f"{name} makes examples of shape {str(wanted).replace('None', 'any')}, "
            f"but {config.data.source} has {shape}. Give the data that it was trained on."
        )


def check_meaning(
    config: ConfigDict, data: Source, class_names: Sequence[str], loaded: LoadedFlow
) -> None:
    """Checks that columns and classes stand for what they did in the run that a flow is from."""
    sides: dict[str, tuple[Sequence[Any], Sequence[Any]]] = {
        "columns": (loaded.columns, data.columns)
    }
    if config.flow.conditional:
        sides["classes"] = loaded.class_names, class_names
    for what, (then, now) in sides.items():
        if not (are_indices(then) or are_indices(now) or list(then) == list(now)):
            raise UserError(
                f"{config.flow.pretrained} knows the {what} {list(then)!r:.200}, but "
                f"{config.data.source} has {list(now)!r:.200}. "
                "Give them those names, in that order."
            )
    if loaded.units and loaded.units.table:
        _check_table(config, data, loaded)
    if config.data.log1p and loaded.units and not loaded.units.log1p:
        raise UserError(f"{config.flow.pretrained} was trained without data.log1p. Turn it off.")


def _check_table(config: ConfigDict, data: Source, loaded: LoadedFlow) -> None:
    """The flow's own transforms are used, so they must suit this data."""
    assert loaded.units
    assert loaded.units.table
    name, table = config.flow.pretrained, loaded.units.table
    if list(map(list, loaded.categories)) != list(map(list, data.categories)):
        raise UserError(f"{name} knows other categories than {config.data.source} has.")
    key, count = "data.condition_columns", len(table.columns)
    if tuple(column_indices(key, config[key], data.columns, count)) != table.given:
        raise UserError(f"Set {key} as it was for {name}.")
    with explaining(f"{name} can't model {config.data.source}"):
        check_known(table, data.train.examples, range(count), data.columns, data.categories)


def _check_use(config: ConfigDict, classes: int, loaded: LoadedFlow) -> None:
    """Checks that a pretrained flow is started and conditioned as it was trained to be."""
    name, earlier = config.flow.pretrained, loaded.config
    if earlier and bool(config.flow.source) != bool(earlier.flow.source):
        start = earlier.flow.source or "noise"
        raise UserError(f"{name} starts from {start}. Set flow.source to match.")
    if isinstance(loaded.flow, UserFlow):
        own = loaded.flow.field.conditions if loaded.flow.field.pipeline else None
        if own is not None and list(own) != list(range(classes)):
            raise UserError(
                f"{name} has {len(own)} prompts or classes, and this run has {classes or 'none'}. "
                "Set flow.conditional=true, with data that has all of them, in that order."
            )
        return
    if (known := loaded.flow.net.classes) != classes:
        raise UserError(
            f"{name} knows {known or 'no'} classes, and this run has {classes or 'none'}. Set "
            f"flow.conditional={str(bool(known)).lower()}, with the data that it was trained on."
        )
    knows_no_class = earlier and not earlier.flow.pretrained and earlier.flow.label_dropout
    if config.sampler.guidance_scale != 1 and not knows_no_class:
        raise UserError(
            f"{name} was not trained with labels dropped, so sampler.guidance_scale must be 1."
        )


def _trained(config: ConfigDict) -> tuple[str, ...]:
    """Returns the sections of the networks that this run trains."""
    used = config.correctors if config.flow.pretrained else ("flow", *config.correctors)
    return () if config.method == "swf" else tuple(name for name in used if name in NETWORKS)


def _check_task(config: ConfigDict, splits: Splits) -> None:
    data, task = splits.train.dataset, config.swf.task
    if config.swf.examples == 1:
        raise UserError("swf.examples cannot be 1.")
    if task == "classes" and (data.labels is None or data.labels.ndim != 1):
        raise UserError(
            f"swf.task=classes needs a label for each example, and {config.data.source} has none."
        )
    if task == "inpainting" and not (data.images and len(splits.validation)):
        raise UserError(
            "swf.task=inpainting needs images, and a data.validation_fraction of them to inpaint."
        )


def _check_unet(name: str, net: ConfigDict) -> None:
    if max((0, *net.attention_levels)) >= len(net.multipliers):
        raise UserError(
            f"{name}.net.multipliers needs an entry for each level, attention_levels included."
        )
    if net.width % net.groups or net.width <= net.groups:
        raise UserError(
            f"{name}.net.groups must divide net.width into groups of 2 or more channels."
        )
    widths = [net.width * net.multipliers[level] for level in (*net.attention_levels, -1)]
    if any(width % net.head_channels for width in widths):
        raise UserError(
            f"{name}.net.head_channels must divide the channels that attention reads: {widths}."
        )
