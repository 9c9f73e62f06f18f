import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmjax
from mmjax.flows.paths import PATHS

X0, X1, NOISE = np.random.default_rng(0).normal(size=(3, 5, 2, 3)).astype(np.float32)


@pytest.mark.parametrize("path", PATHS)
def test_a_path_without_noise_joins_its_pair(path):
    for t, end in [(0, X0), (1, X1)]:
        np.testing.assert_allclose(mmjax.interpolate(X0, X1, t, path=path)[0], end, atol=1e-6)


@given(st.sampled_from(list(PATHS)), st.floats(0.1, 0.9), st.floats(0, 1))
def test_the_velocity_is_the_slope_of_the_path(path, t, sigma):
    (before, _), (_, velocity), (after, _) = (
        mmjax.interpolate(X0, X1, t + h, path=path, sigma=sigma, noise=NOISE)
        for h in (-0.002, 0, 0.002)
    )
    np.testing.assert_allclose(velocity, (after - before) / 0.004, atol=2e-3)


def test_the_bridge_has_brownian_variance_and_is_finite_at_its_ends():
    t, noise = np.float32([0, 0.25, 1]), np.ones((3, 1), np.float32)
    still = 0 * noise
    x, velocity = mmjax.interpolate(
        still, still, t, path="schrodinger_bridge", sigma=2, noise=noise
    )
    np.testing.assert_allclose(x[:, 0] ** 2, 4 * t * (1 - t), atol=1e-6)
    assert np.isfinite(velocity).all()


def test_a_sigma_without_noise_is_refused():
    with pytest.raises(mmjax.UserError, match="needs noise="):
        mmjax.interpolate(X0, X1, 0.5, sigma=0.1)


def test_the_loss_gives_each_example_its_own_condition():
    def told_the_answer(t, x, cond):
        return cond["answer"]

    loss = mmjax.flow_matching_loss(told_the_answer, jax.random.key(0), X0, X1, {"answer": X1 - X0})
    assert loss == pytest.approx(0, abs=1e-10)
