"""What the sampler and the training loop add to their networks' own work."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax.tree_util import Partial
from timing import Row, Timing, peak_gigabytes, timed

import mmjax
from mmjax.correctors.classifier import classifier_displacement, classifier_loss
from mmjax.correctors.score import score_displacement, score_loss
from mmjax.experiment.flow import flow_loss
from mmjax.fields import field_arguments
from mmjax.nets.classifier import Classifier
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet
from mmjax.sampling.cost import count_flops
from mmjax.storage.marginal_store import MarginalStore
from mmjax.training.loop import Batches, train
from mmjax.training.marginals import MarginalBatches, Marginals
from mmjax.training.step import TrainConfig, Trainer

# The network, an example's shape, the batch sizes for sampling and training, and the steps timed.
SIZES = {
    "MLP": (MLP(), (8, 8, 1), 2_000, 128, 400),
    "UNet": (UNet(64, 1, (1, 2), (), 32, 4, 0.0, 2), (24, 24, 3), 32, 8, 12),
}


def rows(scratch: Path) -> Iterator[Row]:
    for name, (net, shape, many, batch, steps) in SIZES.items():
        yield sampler_row(name, net, np.zeros((many, *shape), np.float32))
        yield from training_rows(name, net, shape, TrainConfig(steps, batch, 1e-4), scratch / name)


def sampler_row(name: str, net: MLP | UNet, x: np.ndarray) -> Row:
    key, example = jax.random.key(0), field_arguments(x.shape[1:])
    flow, logits = (
        Partial(n.apply, jax.jit(n.init)(key, *example)) for n in (net, Classifier(net))
    )
    score = Partial(partial(score_displacement, sigma=0.05), flow)
    classifier = Partial(classifier_displacement, logits)
    corrections = [mmjax.Correction(2, score, 1.0), mmjax.Correction(4, classifier, 1.0)]
    call, x = jax.jit(lambda field, x: field(0.5, x)), jax.device_put(x)
    ours, alone = timed(
        partial(mmjax.sample, flow, x, steps=4, solver="midpoint", corrections=corrections),
        lambda: [call(field, x).block_until_ready() for field in [flow] * 8 + [score, classifier]],
        repeats=5,
    )
    work = f"{name}, midpoint x 4 + score + classifier"
    return Row(work, ours, "Its network calls alone", alone)


def training_rows(
    name: str, net: MLP | UNet, shape: tuple[int, ...], train_config: TrainConfig, folder: Path
) -> Iterator[Row]:
    states = np.random.default_rng(0).standard_normal((2, 4_096, *shape), np.float32)
    (store := MarginalStore(folder / "marginals", states.shape)).append(states)
    side = Marginals(store, np.array([0.5, 1]), np.arange(2))

    def pairs(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        rng, x1 = np.random.default_rng(start), states[0, np.arange(start, stop) % 4_096]
        return mmjax.couple(rng, rng.standard_normal(x1.shape, np.float32), x1), x1

    robust = partial(classifier_loss, sigma=0.01, pgd_radius=0.01, pgd_steps=1)
    kinds = {
        "flow": (net, flow_loss, pairs),
        "score": (net, partial(score_loss, sigma=0.05), MarginalBatches([side], 0)),
        "classifier": (Classifier(net), robust, MarginalBatches([side, side], 0)),
    }
    rates = {}
    for kind, (network, loss, batches) in kinds.items():
        trainer = Trainer(network, field_arguments(shape), loss, train_config, seed=0)
        bare = bare_step(trainer, batches)
        work = f"{name}, a step of the {kind}'s training loop"
        in_loop = step_in_loop(trainer, batches, folder / kind)
        yield Row(work, in_loop, "The bare step", bare)
        rates[kind] = bare, gradient_flops(trainer, batches)
    (flow, flow_flops), (classifier, work) = rates["flow"], rates["classifier"]
    expected, baseline = flow.per(flow_flops / work), "Its FLOPs at the flow step's rate"
    yield Row(f"{name}, the classifier's bare step", classifier, baseline, expected)


def bare_step(trainer: Trainer, batches: Batches) -> Timing:
    state, steps = trainer.initial_state(), trainer.train_config.train_steps // 3
    microbatches = trainer.microbatches(batches(0, trainer.train_config.batch_size))

    def work() -> object:
        nonlocal state
        for step in range(1, steps + 1):
            state, _ = trainer.step(state, step, microbatches)
        return state

    return timed(work, repeats=2)[0].per(steps)


def step_in_loop(trainer: Trainer, batches: Batches, folder: Path) -> Timing:
    """Times a step in the faster of the last two thirds, without compiling or checkpointing."""
    taken, third, step = [], trainer.train_config.train_steps // 3, Trainer.step

    def noting(*arguments: object) -> object:
        taken.append(time.perf_counter())
        return step(*arguments)

    with mock.patch.object(Trainer, "step", noting):
        train(trainer, batches, directory=folder, name="loop")
    return Timing(min(-np.diff(taken[::-third][:3])), peak_gigabytes()).per(third)


def gradient_flops(trainer: Trainer, batches: Batches) -> int:
    """Returns the FLOPs of one example's gradient."""
    weights, batch = trainer.abstract_state().weights, batches(0, 1)

    def gradient(t: jax.Array, x: jax.Array, microbatch: tuple) -> object:
        sized = replace(trainer, train_config=replace(trainer.train_config, batch_size=len(x)))
        zeros = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), weights)
        return sized.add_gradient(None, zeros, 1, 0, microbatch)

    return count_flops(gradient, (), batch)
