"""The flow stage: training a flow, or taking in one that is trained."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree, UInt8
from ml_collections import ConfigDict

from mmjax.data.batches import examples_at, rows_at
from mmjax.experiment.candidates import base_candidate
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.correctors import class_count
from mmjax.experiment.frozen import probed_classes
from mmjax.experiment.networks import build_net, build_recipe, flow_loss, training_inputs
from mmjax.experiment.report.pictures import mosaic
from mmjax.experiment.workdir import IMPORTED, earlier_inputs, in_use, stage
from mmjax.fields import NO_CLASS, Field, field_arguments
from mmjax.fitting.training import Batches, train
from mmjax.flows.adapters import classifier_free
from mmjax.flows.couplings import couple
from mmjax.pretrained.imported import ImportedFlow
from mmjax.pretrained.own import OwnFlow, same_outputs

_PREVIEWS = 32
_KINDS = {"target": "FM", "variance_preserving": "VP-CFM", "schrodinger_bridge": "SB-CFM"}


def fit_flow(run: Context) -> Trained:
    section, units, coupling = run.config.flow, run.units, _coupling(run.config.flow)
    net = build_net(section, class_count(run.config, "flow", run.classes))
    path = in_use(path=section.path != "linear" and section.path, sigma=section.path_sigma)
    inputs = training_inputs(section) | {"coupling": {"name": section.coupling} | coupling}
    inputs |= in_use(path=path, label_dropout=section.conditional and section.label_dropout)
    folder, origin = _flow_stage(run, inputs), run.starts("train", _PREVIEWS).origin

    def preview(weights: PyTree) -> UInt8[np.ndarray, "height width channels"]:
        flow = Trained(Partial(net.apply, weights), folder, "")
        sampler = run.sampler(base_candidate(run.config), flow, origin)
        return mosaic(units.decode(np.nan_to_num(sampler(jax.random.key(0), _PREVIEWS))))

    weights = train(
        net,
        field_arguments(units.shape),
        partial(flow_loss, **path),
        _pairs(run, partial(couple, coupling=section.coupling, **coupling)),
        build_recipe(section),
        seed=run.seed("flow"),
        directory=folder,
        name="flow",
        preview=preview if units.images else None,
    )
    kind = _KINDS.get(section.path, "I-CFM" if section.coupling == "independent" else "OT-CFM")
    return _trained(run, Partial(net.apply, weights), folder, kind)


def as_sampled(config: ConfigDict, velocity: Field) -> Field:
    """Returns the velocity that is solved, forwards and backwards alike."""
    scale = config.sampler.guidance_scale
    return velocity if scale == 1 else classifier_free(velocity, scale)


def _trained(run: Context, velocity: Field, folder: Path, kind: str) -> Trained:
    scale = run.config.sampler.guidance_scale
    use = "" if scale == 1 else f" guided by {scale}"
    return Trained(as_sampled(run.config, velocity), folder, kind, use)


def _coupling(section: ConfigDict) -> dict[str, Any]:
    if section.coupling != "sinkhorn":
        return {}
    if section.path == "schrodinger_bridge":
        return {"epsilon": 2 * section.path_sigma**2, "relative": False}
    return {"epsilon": section.sinkhorn_epsilon}


def _pairs(run: Context, pair: Callable[..., np.ndarray]) -> Batches:
    """Returns the stream of (x0, x1, classes) that a flow is trained on."""
    section, data, flip = run.config.flow, run.splits.train, run.config.data.flip
    classes, seed = run.train_classes() if section.conditional else None, run.seed("flow data")

    def batches(start: int, stop: int) -> tuple[np.ndarray | None, ...]:
        x1 = examples_at(data, run.units, flip, seed, start, stop)
        rng = np.random.default_rng([run.seed("flow noise"), start])
        if run.source:
            x0 = examples_at(run.source.train, run.units, flip, run.seed("source"), start, stop)
        else:
            x0 = rng.standard_normal(x1.shape, np.float32)
        if classes is None:
            return pair(rng, x0, x1), x1, None
        true = classes[rows_at(len(data), flip, seed, start, stop)]
        told = np.where(rng.random(len(true)) < section.label_dropout, NO_CLASS, true)
        return pair(rng, x0, x1, true), x1, told

    return batches


def import_flow(run: Context, flow: ImportedFlow | OwnFlow) -> Trained:
    if isinstance(flow, ImportedFlow):
        folder = _flow_stage(run, flow.identity())
        if not (folder / IMPORTED).exists():
            flow.save(folder / IMPORTED)
    else:
        probe = flow.probe(run.units.shape, probed_classes(run.config, run.classes))
        # Another machine rounds otherwise, which is no reason to start anew.
        earlier = (inputs.get("probe") for inputs in earlier_inputs(run.workdir, "flow"))
        probe = next((other for other in earlier if other and same_outputs(probe, other)), probe)
        folder = _flow_stage(run, {"function": flow.kind, "probe": probe})
    return _trained(run, flow.velocity(), folder, flow.kind)


def _flow_stage(run: Context, inputs: dict[str, Any]) -> Path:
    """Every later stage depends on the seed and the training data through this one's name."""
    train, flip = run.splits.train.digest(), run.config.data.flip
    data = {"train": train, "flip": flip, "units": asdict(run.units)}
    data |= in_use(
        labels=run.config.flow.conditional and run.labels_digest(),
        source=run.source and run.source.train.digest(),
    )
    return stage(run.workdir, "flow", inputs | {"seed": run.config.seed, "data": data})
