"""Accumulation, rematerialisation and mixed precision."""

from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

from mmjax.devices import spread
from mmjax.experiment.flow import flow_loss
from mmjax.fields import field_arguments
from mmjax.nets.unet import UNet
from mmjax.pretrained.network import NetworkFlow
from mmjax.training.step import TrainConfig, Trainer

NET = UNet(8, 1, (1,), (), head_channels=8, groups=2, dropout=0.2)
TRAINER = Trainer(NET, field_arguments((6, 6, 1)), flow_loss, TrainConfig(1, 7, 1e-3), seed=0)
BATCH = tuple(np.random.default_rng(0).normal(size=(2, 7, 6, 6, 1)).astype(np.float32))


@pytest.fixture(scope="module")
def weights():
    random = np.random.default_rng(1)
    like = TRAINER.abstract_state().weights
    return jax.tree.map(lambda a: 0.2 * random.normal(size=a.shape).astype(np.float32), like)


@pytest.fixture(scope="module")
def whole(weights):
    return gradient(TRAINER, weights)


def gradient(trainer, weights):
    return trainer.gradient(weights, 1, trainer.microbatches(BATCH))


def error(found, expected):
    return optax.tree.norm(optax.tree.sub(found, expected)) / optax.tree.norm(expected)


@pytest.mark.slow
def test_parts_and_rematerialisation_give_the_gradient_of_the_whole_batch(weights, whole):
    trainer = replace(TRAINER, network=replace(NET, remat=True), microbatch=3)
    assert len(trainer.microbatches(BATCH)) == -(-7 // (3 * jax.device_count()))
    found, terms = gradient(trainer, weights)
    assert error(found, whole[0]) < 1e-5
    assert error(terms, whole[1]) < 1e-5


def test_rematerialisation_keeps_far_fewer_activations(weights):
    def kept(net):
        backwards = jax.eval_shape(lambda w: jax.vjp(lambda w: net.apply(w, 0.5, x), w)[1], weights)
        return sum(leaf.size for leaf in jax.tree.leaves(backwards))

    x = np.zeros((64, 6, 6, 1), np.float32)
    assert kept(replace(NET, remat=True)) < kept(NET) / 4


def test_mixed_precision_is_used_only_where_the_hardware_has_it(weights, whole, monkeypatch):
    flow, (x, _) = NetworkFlow("", NET, weights, (6, 6, 1)), BATCH
    for has in (False, True):
        for module in ("training.step", "pretrained.network"):
            monkeypatch.setattr(f"mmjax.{module}.has_bfloat16", lambda has=has: has)
        program = jax.make_jaxpr(flow.velocity(mixed_precision=True))(0.5, x)
        products = [e for e in program.eqns if e.primitive.name == "conv_general_dilated"]
        assert {e.outvars[0].aval.dtype.name for e in products} == {
            "bfloat16" if has else "float32"
        }
        assert program.out_avals[0].dtype == np.float32
    found, _ = gradient(replace(TRAINER, mixed_precision=True), weights)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(found)} == {"float32"}
    assert 1e-4 < error(found, whole[0]) < 0.1


def test_each_device_holds_only_its_own_rows():
    rows = np.arange(4 * jax.device_count())
    shards = [shard.data for shard in spread(rows).addressable_shards]
    np.testing.assert_array_equal(shards, rows.reshape(-1, 4))
