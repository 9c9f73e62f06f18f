"""The flow stage: training a flow, or taking in one that is trained."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree, UInt8

from mmjax.data.batches import examples_at
from mmjax.experiment.candidates import base_candidate
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.networks import build_net, build_recipe, training_inputs
from mmjax.experiment.report.pictures import mosaic
from mmjax.experiment.workdir import IMPORTED, earlier_inputs, stage
from mmjax.fields import field_arguments
from mmjax.fitting.training import train
from mmjax.flows.couplings import COUPLINGS, coupled_noise
from mmjax.flows.loss import flow_matching_loss
from mmjax.pretrained.imported import ImportedFlow
from mmjax.pretrained.own import OwnFlow, same_outputs


def fit_flow(run: Context) -> Trained:
    section, units, flip = run.config.flow, run.units, run.config.data.flip
    net = build_net(section)
    options = {"epsilon": section.sinkhorn_epsilon} if section.coupling == "sinkhorn" else {}
    coupling = partial(COUPLINGS[section.coupling], **options)
    inputs = training_inputs(section) | {"coupling": {"name": section.coupling} | options}
    folder = _flow_stage(run, inputs)

    def batches(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        data = examples_at(run.splits.train, units, flip, run.seed("flow data"), start, stop)
        rng = np.random.default_rng([run.seed("flow noise"), start])
        return coupled_noise(rng, data, coupling), data

    def preview(weights: PyTree) -> UInt8[np.ndarray, "height width channels"]:
        sampler = base_candidate(run.config).sampler(Partial(net.apply, weights), units.shape)
        return mosaic(units.decode(np.nan_to_num(sampler(jax.random.key(0), 32))))

    weights = train(
        net,
        field_arguments(units.shape),
        flow_matching_loss,
        batches,
        build_recipe(section),
        seed=run.seed("flow"),
        directory=folder,
        name="flow",
        preview=preview if units.images else None,
    )
    kind = "I-CFM" if section.coupling == "independent" else "OT-CFM"
    return Trained(Partial(net.apply, weights), folder, kind)


def import_flow(run: Context, flow: ImportedFlow | OwnFlow) -> Trained:
    if isinstance(flow, ImportedFlow):
        folder = _flow_stage(run, flow.identity())
        if not (folder / IMPORTED).exists():
            flow.save(folder / IMPORTED)
    else:
        probe = flow.probe(run.units.shape)
        # Another machine rounds otherwise, which is no reason to start anew.
        earlier = (inputs.get("probe") for inputs in earlier_inputs(run.workdir, "flow"))
        probe = next((other for other in earlier if other and same_outputs(probe, other)), probe)
        folder = _flow_stage(run, {"function": flow.kind, "probe": probe})
    return Trained(flow.velocity(), folder, flow.kind)


def _flow_stage(run: Context, inputs: dict[str, Any]) -> Path:
    """Every later stage depends on the seed and the training data through this one's name."""
    train, flip = run.splits.train.digest(), run.config.data.flip
    data = {"train": train, "flip": flip, "units": asdict(run.units)}
    return stage(run.workdir, "flow", inputs | {"seed": run.config.seed, "data": data})
