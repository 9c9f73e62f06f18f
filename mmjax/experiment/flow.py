"""The flow stage."""

from dataclasses import asdict
from functools import partial

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree, UInt8

from mmjax.data.batches import examples_at
from mmjax.experiment.candidates import base_candidate
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.networks import build_net, build_recipe, training_inputs
from mmjax.experiment.report.pictures import mosaic
from mmjax.experiment.workdir import stage
from mmjax.fitting.training import train
from mmjax.flows.couplings import COUPLINGS, coupled_noise
from mmjax.flows.loss import flow_matching_loss


def fit_flow(run: Context) -> Trained:
    section, units, flip = run.config.flow, run.units, run.config.data.flip
    net = build_net(section)
    options = {"epsilon": section.sinkhorn_epsilon} if section.coupling == "sinkhorn" else {}
    coupling = partial(COUPLINGS[section.coupling], **options)
    inputs = training_inputs(section) | {
        "seed": run.config.seed,
        "data": {"train": run.splits.train.digest(), "flip": flip, "units": asdict(units)},
        "coupling": {"name": section.coupling} | options,
    }
    folder = stage(run.workdir, "flow", inputs)

    def batches(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        data = examples_at(run.splits.train, units, flip, run.seed("flow data"), start, stop)
        rng = np.random.default_rng([run.seed("flow noise"), start])
        return coupled_noise(rng, data, coupling), data

    def preview(weights: PyTree) -> UInt8[np.ndarray, "height width channels"]:
        sampler = base_candidate(run.config).sampler(Partial(net.apply, weights), units.shape)
        return mosaic(units.decode(np.nan_to_num(sampler(jax.random.key(0), 32))))

    weights = train(
        net,
        units.shape,
        flow_matching_loss,
        batches,
        build_recipe(section),
        seed=run.seed("flow"),
        directory=folder,
        name="flow",
        preview=preview if units.images else None,
    )
    return Trained(Partial(net.apply, weights), folder)
