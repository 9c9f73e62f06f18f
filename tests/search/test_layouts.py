"""PyTorch's images have their channels first, which must not change what a corrector learns."""

import jax
import numpy as np
import pytest

import mmjax
from tests.helpers import gaussian_velocity

FLOW = mmjax.Flow(gaussian_velocity, flops=1e8)
NOISE = np.random.default_rng(0).standard_normal((200, 8, 8, 3), np.float32)
IMAGES = (NOISE + np.roll(NOISE, 1, axis=1) + np.roll(NOISE, 1, axis=2)) * np.float32([1, 2, 3])
SETTINGS = {
    "moments": {},
    "sliced": {"directions": 64},
    "score": {"train_steps": 5, "net": {"width": 8, "depth": 1}},
}


@pytest.mark.slow
@pytest.mark.parametrize("method", SETTINGS)
def test_a_corrector_moves_images_alike_in_either_layout(method):
    def displacement(axes):
        data, source = IMAGES.transpose(axes), NOISE.transpose(axes)
        options = {"key": jax.random.key(0), "steps": 1, "solver": "euler", "at_steps": [-1]}
        flow = FLOW.wrapped(lambda velocity: lambda t, x: 0.1 * velocity(t, x))
        corrector = mmjax.fit_corrector(
            method, flow, data, source=source, **options | SETTINGS[method]
        )
        return np.transpose(corrector(1.0, source[:8]), np.argsort(axes))

    last, first = displacement((0, 1, 2, 3)), displacement((0, 3, 1, 2))
    assert last.std() > 0
    np.testing.assert_allclose(first, last, atol=0.01 * last.std())
