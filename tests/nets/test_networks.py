import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmjax
from mmjax.nets import build_network
from mmjax.nets.blocks import attend, dropout
from mmjax.nets.classifier import Classifier
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet

KEY = jax.random.key(0)
SMALL = UNet(8, 1, (1, 2), (1,), head_channels=8, groups=2, dropout=0.5, fold=2)


def weight_shapes(net, shape):
    return jax.eval_shape(net.init, KEY, jnp.zeros(()), jnp.zeros((1, *shape)))


def test_the_papers_flow_has_torchcfms_parameter_count():
    net = build_network(mmjax.load_config("cifar_score").flow.net)
    assert net == UNet()
    assert sum(w.size for w in jax.tree.leaves(weight_shapes(net, (32, 32, 3)))) == 35_746_307


@pytest.mark.parametrize("shape", [(24, 40, 1), (7, 13, 3), (1, 1, 1)])
def test_any_image_size_fits(shape):
    x = jnp.zeros((2, *shape))
    for net, expected in [(SMALL, x.shape), (MLP(8, 1), x.shape), (Classifier(SMALL), (2,))]:
        assert jax.eval_shape(net.apply, weight_shapes(net, shape), 0.5, x).shape == expected


@pytest.mark.parametrize("net", [SMALL, MLP(8, 1, dropout=0.5)], ids=["unet", "mlp"])
def test_each_example_gets_its_own_time_and_dropout_needs_a_key(net):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 6, 10, 1))
    weights = jax.tree.map(lambda w: rng.normal(0, 0.3, w.shape), weight_shapes(net, x.shape[1:]))
    apply = jax.jit(net.apply)
    times = jnp.array([0.1, 0.9])
    together, early = apply(weights, times, x), apply(weights, 0.1, x)
    np.testing.assert_allclose(together[0], early[0], atol=1e-4)
    assert not np.allclose(together[1], early[1], atol=1e-3)
    assert not np.allclose(together, apply(weights, times, x, rngs={"dropout": KEY}), atol=1e-3)


def test_dropout_keeps_the_mean_with_masks_that_are_independent():
    class TwoLayers(nn.Module):
        def __call__(self, h):
            return jnp.stack([dropout(self, h, 0.1), dropout(self, h, 0.1)])

    def layers(key):
        return TwoLayers().apply({}, jnp.ones((64, 64, 16)), rngs={"dropout": key})

    outputs = np.concatenate(jax.vmap(layers)(jax.random.split(KEY, 3)))
    np.testing.assert_allclose(np.unique(outputs), [0, 1 / 0.9], rtol=1e-6)
    np.testing.assert_allclose(outputs.mean(axis=(1, 2, 3)), 1, atol=0.006)
    # Other keys and layers, and neighbours along each axis. The standard error is 0.004.
    masks = [*outputs, *(np.roll(outputs[0], 1, axis) for axis in range(3))]
    np.testing.assert_allclose(np.corrcoef(np.reshape(masks, (9, -1))), np.eye(9), atol=0.02)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_attention_has_the_values_and_gradients_of_jaxs_own(dtype, tolerance):
    parts = 3 * jax.random.normal(jax.random.key(0), (3, 2, 16, 3, 8), dtype)

    def outputs(attention):
        y, backwards = jax.vjp(attention, *parts)
        return y, *backwards(y)

    for found, expected in zip(*map(outputs, (attend, jax.nn.dot_product_attention)), strict=True):
        assert found.dtype == dtype
        found, expected = np.float32(found), np.float32(expected)
        np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())
