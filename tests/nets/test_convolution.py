from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.tree_util import Partial

from mmjax.nets.convolution import convolve
from mmjax.sampling.cost import count_flops


@pytest.mark.parametrize(
    ("size", "padding"), [((8, 8), "SAME"), ((7, 13), 1), ((9, 6), "VALID"), ((3, 4), "SAME")]
)
def test_each_form_has_the_values_gradients_and_cost_of_the_direct_one(size, padding):
    x = np.random.default_rng(0).standard_normal((2, *size, 64), np.float32)
    direct, ours = (
        nn.Conv(65, (3, 3), 1, padding, conv_general_dilated=f) for f in (None, convolve)
    )
    weights = direct.init(jax.random.key(0), x)

    def outputs(net, weights, x):
        y, backwards = jax.vjp(net.apply, weights, x)
        return jax.tree.leaves((y, backwards(y)))

    both = (jax.jit(partial(outputs, net))(weights, x) for net in (ours, direct))
    for found, expected in zip(*both, strict=True):
        np.testing.assert_allclose(found, expected, atol=3e-5 * np.abs(expected).max())
    fields = (Partial(lambda t, x, net=net: net.apply(weights, x)) for net in (ours, direct))
    assert len({count_flops(field, x.shape[1:]) for field in fields}) == 1
