import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmjax
from mmjax.flows.adapters import PREDICTIONS, DiffusionFlow
from tests.helpers import MEAN, STD, gaussian_path, gaussian_velocity

LINEAR = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
X0 = np.linspace(-2, 2, 9, dtype=np.float32)[:, None]


def gaussian_model(prediction, alpha_bars=LINEAR, error=0.0):
    """The exact diffusion model of N(MEAN, STD²), as a flow."""

    def network(timestep, x):
        signal, noise = (
            jnp.interp(timestep, np.arange(1000), np.sqrt(share))
            for share in (alpha_bars, 1 - alpha_bars)
        )
        whitened = (x - signal * MEAN) / ((signal * STD) ** 2 + noise**2)
        data, epsilon = MEAN + signal * STD**2 * whitened, noise * whitened
        v = signal * epsilon - noise * data
        return {"epsilon": epsilon, "sample": data, "v_prediction": v}[prediction] + error

    return DiffusionFlow(network, alpha_bars, prediction)


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_a_diffusion_model_has_the_velocity_of_the_straight_path(prediction):
    flow = gaussian_model(prediction)
    for t in (flow.times[-1], 0.1, 0.5, 0.9, flow.times[0]):
        np.testing.assert_allclose(flow(t, X0), gaussian_velocity(t, X0), atol=5e-3)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
def test_solves_reach_both_ends_of_time(prediction, solver):
    flow = gaussian_model(prediction)
    x1 = mmjax.sample(flow, X0, steps=50, solver=solver)
    np.testing.assert_allclose(x1, gaussian_path(1, X0), atol=0.03)
    back = mmjax.backward_marginals(flow, x1, steps=50, solver=solver)[0]
    np.testing.assert_allclose(back, X0, atol=0.01)


def test_an_error_in_epsilon_is_not_blown_up_at_t_0():
    cosine = np.cos(np.linspace(0.01, 0.99997, 1000) * np.pi / 2) ** 2
    for alpha_bars in (LINEAR, cosine):
        exact, wrong = (gaussian_model("epsilon", alpha_bars, error) for error in (0, 0.005))
        assert jnp.abs(wrong(0.0, X0) - exact(0.0, X0)).max() < 0.15


def test_a_model_with_noise_at_t_1_is_turned_round_with_its_conditions():
    def backwards(s, x, shift):
        return -gaussian_velocity(1 - s, x) - shift

    flow = jax.jit(lambda flow: mmjax.sample(flow, X0, steps=20, cond=np.zeros((9, 1))))
    x1 = flow(mmjax.reverse_time(jax.tree_util.Partial(backwards)))
    np.testing.assert_allclose(x1, gaussian_path(1, X0), atol=1e-4)
    turned = mmjax.reverse_time(backwards)(0.2, X0, 1.0)
    np.testing.assert_allclose(turned, gaussian_velocity(0.2, X0) + 1, atol=1e-5)
