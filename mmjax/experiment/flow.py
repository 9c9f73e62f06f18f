"""The flow's stage: training a flow from its config section, or taking in a pretrained one."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree, UInt8
from ml_collections import ConfigDict

from mmjax.data.batches import examples_at, rows_at
from mmjax.data.dataset import Subset
from mmjax.devices import on_own_devices
from mmjax.experiment.context import Context, Trained, base_spec, class_count
from mmjax.experiment.pretrained import fingerprint_classes
from mmjax.experiment.report.images import mosaic
from mmjax.experiment.workdir import IMPORTED, in_use
from mmjax.fields import NO_CLASS, Field, Scalar, field_arguments
from mmjax.flows.adapters import classifier_free
from mmjax.flows.couplings import couple
from mmjax.flows.fingerprint import fingerprint, matching_fingerprint
from mmjax.flows.paths import flow_matching_loss
from mmjax.nets import NETS, build_network, fields_of
from mmjax.pretrained.families import UserFlow
from mmjax.pretrained.network import NetworkFlow
from mmjax.processes import by_leader
from mmjax.training.loop import Batches, train
from mmjax.training.step import Loss, TrainConfig, Trainer
from mmjax.training.validation import Validation

_PREVIEWS = 32
# Each held-out example is paired with several noises, up to this many pairs and numbers in all.
_VALIDATION_PAIRS, _VALIDATION_NUMBERS = 8_192, 2**19
_KINDS = {"target": "FM", "variance_preserving": "VP-CFM", "schrodinger_bridge": "SB-CFM"}


def flow_stage(run: Context, flow: NetworkFlow | UserFlow | None) -> Path:
    """Returns the folder of the `flow` that is given, or else of the one that the run trains.

    Every later stage depends on the seed and the training data through its name.
    """
    data = {"train": run.splits.train.digest(), "flip": run.config.data.flip}
    data |= {"units": run.units.record()} | in_use(
        labels=run.config.flow.conditional and run.labels_digest(),
        source=run.source and run.source.train.digest(),
        validation=_validation_inputs(run),
    )
    inputs = _identity(run, flow) | {"seed": run.config.seed, "data": data}
    return run.store.stage("flow", inputs, announce=True).folder


def flow_name(config: ConfigDict, folder: Path) -> str:
    return folder.name + _use(config)


def fit_flow(run: Context, folder: Path) -> Trained:
    section, units = run.config.flow, run.units
    classes = class_count(run.config, "flow", run.classes)
    net = build_network(section.net, classes, units.condition_width)
    source = run.starts("train", _PREVIEWS).source

    def preview(weights: PyTree) -> UInt8[np.ndarray, "height width channels"]:
        flow = Trained(Partial(net.apply, weights), folder, "")
        sampler = run.sampler(base_spec(run.config), flow, source)
        return mosaic(units.decode(np.nan_to_num(sampler(jax.random.key(0), _PREVIEWS))))

    loss = partial(flow_loss, **_path(section))
    trainer = build_trainer(section, net, units.encoded_shape, loss, run.seed("flow"))
    weights = train(
        trainer,
        _pairs(run, run.splits.train),
        directory=folder,
        name="flow",
        preview=preview if units.images else None,
        validation=_validation(run, trainer) if section.validate_every else None,
    )
    kind = _KINDS.get(section.path, "I-CFM" if section.coupling == "independent" else "OT-CFM")
    return _trained(run.config, NetworkFlow(kind, net, weights, units.encoded_shape), folder)


def import_flow(run: Context, flow: NetworkFlow | UserFlow, folder: Path) -> Trained:
    if isinstance(flow, NetworkFlow) and not (folder / IMPORTED).exists():
        flow.save(folder / IMPORTED)
    return _trained(run.config, flow, folder)


def as_sampled(config: ConfigDict, flow: NetworkFlow | UserFlow) -> Field:
    """Returns the velocity that is solved, forwards and backwards alike."""
    velocity = on_own_devices(flow.velocity(config.sampler.mixed_precision))
    scale = config.sampler.guidance_scale
    return velocity if scale == 1 else classifier_free(velocity, scale)


def _trained(config: ConfigDict, flow: NetworkFlow | UserFlow, folder: Path) -> Trained:
    return Trained(as_sampled(config, flow), folder, flow.kind, _use(config))


def _use(config: ConfigDict) -> str:
    scale, mixed = config.sampler.guidance_scale, config.sampler.mixed_precision
    return f" guided by {scale}" * (scale != 1) + " in mixed precision" * mixed


def _identity(run: Context, flow: NetworkFlow | UserFlow | None) -> dict[str, Any]:
    if isinstance(flow, NetworkFlow):
        return flow.identity()
    if isinstance(flow, UserFlow):
        outputs = fingerprint(flow.field, run.shape, fingerprint_classes(run.config, run.classes))
        earlier = (inputs.get("probe") for inputs in run.store.earlier_inputs("flow"))
        return in_use(flops=flow.field.flops) | {
            "function": flow.kind,
            "probe": by_leader(lambda: matching_fingerprint(outputs, earlier)),
        }
    section = run.config.flow
    coupling = {"name": section.coupling} | _coupling(section)
    dropout = section.conditional and section.label_dropout
    optional = in_use(path=_path(section), label_dropout=dropout)
    return training_inputs(section) | {"coupling": coupling} | optional


def _path(section: ConfigDict) -> dict[str, Any]:
    return in_use(path=section.path != "linear" and section.path, sigma=section.path_sigma)


def _coupling(section: ConfigDict) -> dict[str, Any]:
    if section.coupling != "sinkhorn":
        return {}
    if section.path == "schrodinger_bridge":
        return {"epsilon": 2 * section.path_sigma**2, "relative": False}
    return {"epsilon": section.sinkhorn_epsilon}


def _validation(run: Context, trainer: Trainer) -> Validation:
    size, batches = run.config.flow.batch_size, _pairs(run, run.splits.validation)
    count = max(min(_VALIDATION_PAIRS, _VALIDATION_NUMBERS // math.prod(run.shape)), size)
    # Batch by batch, since a coupling depends on the batch's size.
    parts = [batches(start, start + size) for start in range(0, count, size)]
    pairs = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    return Validation(trainer, pairs, run.config.flow.validate_every)


def _validation_inputs(run: Context) -> dict[str, Any]:
    every = 0 if run.config.flow.pretrained else run.config.flow.validate_every
    return {"every": every, "examples": run.splits.validation.digest()} if every else {}


def _pairs(run: Context, data: Subset) -> Batches:
    """Returns the stream of (x0, x1, conditions) that a flow is trained on."""
    section, flip, seed = run.config.flow, run.config.data.flip, run.seed("flow data")
    classes = run.classes.indices(data) if section.conditional and run.classes else None
    pair: Callable[..., np.ndarray] = partial(
        couple, coupling=section.coupling, **_coupling(section)
    )

    def batches(start: int, stop: int) -> tuple[np.ndarray | None, ...]:
        x1 = examples_at(data, run.units, flip, seed, start, stop)
        rng = np.random.default_rng([run.seed("flow noise"), start])
        if run.source:
            x0 = examples_at(run.source.train, run.units, flip, run.seed("source"), start, stop)
        else:
            x0 = rng.standard_normal(x1.shape, np.float32)
        if run.units.condition_width:
            return x0, x1, run.units.conditions(data[rows_at(len(data), flip, seed, start, stop)])
        if classes is None:
            return pair(rng, x0, x1), x1, None
        true = classes[rows_at(len(data), flip, seed, start, stop)]
        told = np.where(rng.random(len(true)) < section.label_dropout, NO_CLASS, true)
        return pair(rng, x0, x1, true), x1, told

    return batches


def build_trainer(
    section: ConfigDict, net: nn.Module, shape: tuple[int, ...], loss: Loss, seed: int
) -> Trainer:
    train_config = TrainConfig(**fields_of(TrainConfig, section))
    options = fields_of(Trainer, section)
    return Trainer(net, field_arguments(shape), loss, train_config, seed, **options)


def training_inputs(section: ConfigDict) -> dict[str, Any]:
    """Returns the settings of the network and the training that the trained weights depend on."""
    net = {"kind": section.net.kind} | fields_of(NETS[section.net.kind], section.net)
    train_config = fields_of(TrainConfig, section)
    net.pop("remat", None)
    del train_config["checkpoint_every"]
    return {"net": net} | train_config


def flow_loss(*arguments: Any, **path: Any) -> dict[str, Scalar]:
    return {"flow_matching": flow_matching_loss(*arguments, **path)}
