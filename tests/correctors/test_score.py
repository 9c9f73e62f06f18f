from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmjax
from mmjax.correctors.score import score_displacement, score_loss
from tests.helpers import MEAN, STD


def linear(slope, t, x):
    return slope * (x - MEAN)


@pytest.mark.parametrize("sigma", [0.3, 1.0])
def test_the_fitted_step_at_alpha_one_is_tweedies_denoiser(sigma):
    data = MEAN + STD * np.random.default_rng(0).normal(size=(400_000, 1))

    def loss(slope):
        network = partial(linear, slope)
        return score_loss(network, jax.random.key(0), jnp.ones(len(data)), data, sigma=sigma)

    # The loss is quadratic in the slope, so one Newton step finds its minimum.
    gradient = jax.grad(lambda slope: loss(slope)["denoising"])
    slope = -gradient(0.0) / jax.grad(gradient)(0.0)
    noisy = np.linspace(0, 4, 5)[:, None]
    denoised = mmjax.sample(
        lambda t, x: 0 * x,
        noisy,
        steps=1,
        corrector=partial(score_displacement, partial(linear, slope), sigma=sigma),
        schedule=mmjax.Schedule(alpha=[0, 1]),
    )
    posterior_mean = MEAN + STD**2 / (STD**2 + sigma**2) * (noisy - MEAN)
    np.testing.assert_allclose(denoised, posterior_mean, atol=0.01)
