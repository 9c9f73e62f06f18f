"""Training steps with dropout. A process of its own gives these functions two devices."""

import json
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest

import mmjax
from mmjax.devices import on_each
from mmjax.experiment.correctors import method_of
from mmjax.experiment.flow import build_trainer, flow_loss
from mmjax.fields import field_arguments, precise
from mmjax.nets import build_network, convolution
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet
from mmjax.training.step import TrainConfig, Trainer
from tests.helpers import python


def on_two_devices(function, *arguments):
    name = function.__name__
    code = f"import json, tests.scale.test_dropout as t; print(json.dumps(t.{name}(*{arguments})))"
    process = python("-c", code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="2")
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def one_step(trainer, batch):
    """Starts from random weights: a new network's zeros would hide the dropout."""
    random = np.random.default_rng(0)

    def draw(like):
        fan_in = like.size // like.shape[-1] if like.ndim > 1 else 4
        return (random.random(like.shape, np.float32) - 0.5) * np.float32(2 / fan_in**0.5)

    like = trainer.abstract_state()
    state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), like)
    state = state._replace(weights=jax.tree.map(draw, like.weights))
    after, metrics = trainer.step(
        jax.device_put(jax.tree.map(np.copy, state), on_each(jax.devices())),
        1,
        trainer.microbatches(batch),
    )
    moved = jax.tree.leaves(
        jax.tree.map(lambda a, b: np.any(a != np.asarray(b)), state.weights, after.weights)
    )
    found = {name: float(value) for name, value in metrics.items()}
    return found | {"moved": float(np.mean(moved)), "devices": len(metrics["loss"].devices())}


def small_steps(rate):
    batch = tuple(np.random.default_rng(0).normal(size=(2, 4, 4, 4, 1)).astype(np.float32))
    unet = UNet(8, 1, (1,), (), head_channels=8, groups=2, remat=True)
    trainer = Trainer(unet, field_arguments((4, 4, 1)), flow_loss, TrainConfig(1, 4, 1e-3), seed=0)
    nets = (replace(net, dropout=rate) for net in (unet, MLP(8, 2)))
    return [one_step(replace(trainer, network=net), batch) for net in nets]


@pytest.mark.slow
def test_two_devices_drop_what_one_does():
    steps = on_two_devices(small_steps, 0.3), small_steps(0.3), small_steps(0.0)
    for two, one, without in zip(*steps, strict=True):
        assert two.pop("devices") == 2
        assert two == pytest.approx({name: one[name] for name in two}, rel=1e-4)
        assert two["gradient_norm"] != pytest.approx(without["gradient_norm"], rel=1e-3)


def cifar_step(name):
    # The convolutions that accelerators run. A CPU's own forms take far longer to compile.
    convolution.MIN_CHANNELS = np.inf
    config = mmjax.load_config("cifar_classifier" if name == "classifier" else "cifar_score")
    section = config[name]
    section.batch_size = 2
    x, y = np.random.default_rng(0).uniform(-1, 1, (2, 2, 32, 32, 3)).astype(np.float32)
    if name == "flow":
        net, loss, batch = build_network(section.net), flow_loss, (x, y)
    else:
        method = method_of(config, name)
        net, loss = method.network(method.net, 0), precise(partial(method.loss, 1.0))
        batch = (np.float32([0.3, 1]), x, y)[: 1 + len(method.sides)]
    found = one_step(build_trainer(section, net, x.shape[1:], loss, seed=0), batch)
    return found | {"dropout": section.net.dropout}


@pytest.mark.smoke
@pytest.mark.parametrize("name", ["flow", "score", "classifier"])
def test_the_cifar_networks_take_a_step_at_full_size_on_two_devices(name):
    found = on_two_devices(cifar_step, name)
    assert (found["devices"], found["dropout"]) == (2, 0.1)
    assert 0 < found["loss"] < np.inf
    assert 0 < found["gradient_norm"] < np.inf
    assert found["moved"] > 0.9
