from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from mmjax.correctors.classifier import (
    alignment_loss,
    attack,
    classifier_displacement,
    classifier_loss,
)

KEY = jax.random.key(0)
WEIGHTS = np.array([3.0, -4.0, 0.0, 0.0], np.float32)
BACKWARD, FORWARD = np.random.default_rng(0).normal(size=(2, 32, 4)).astype(np.float32)
TIMES = np.ones(32, np.float32)
loss = partial(classifier_loss, sigma=0.1, pgd_radius=0.05, pgd_steps=3)


def linear(t, x):
    return x @ WEIGHTS


def test_the_displacement_is_the_gradient_of_the_log_probability():
    expected = (1 - expit(FORWARD @ WEIGHTS))[:, None] * WEIGHTS
    np.testing.assert_allclose(classifier_displacement(linear, 0.5, FORWARD), expected, atol=1e-5)


def test_a_linear_classifier_has_the_closed_form_clean_and_worst_case_losses():
    def expected(margin):
        backward, forward = BACKWARD @ WEIGHTS - margin, FORWARD @ WEIGHTS + margin
        return np.mean(np.logaddexp(0, -backward) + np.logaddexp(0, forward))

    terms = loss(linear, KEY, TIMES, BACKWARD, FORWARD)
    assert terms["cross_entropy"] == pytest.approx(expected(0), rel=1e-5)
    # |w| = 5, and a root mean square of 0.05 over 4 coordinates is a length of 0.1.
    assert terms["adversarial"] == pytest.approx(expected(5 * 0.1), rel=1e-5)


@given(st.floats(0, 0.2), st.integers(0, 3))
def test_an_attack_stays_in_its_ball_and_never_lowers_a_convex_loss(radius, steps):
    attacked = attack(lambda x: jnp.exp(x).sum(), BACKWARD, radius, steps)
    assert np.sqrt(np.mean((attacked - BACKWARD) ** 2, axis=1)).max() <= radius + 1e-6
    assert np.all(jnp.exp(attacked).sum(1) >= jnp.exp(BACKWARD).sum(1) - 1e-5)


@pytest.mark.parametrize(("sign", "expected"), [(-1, 0), (1, 2)])
def test_alignment_is_best_when_the_gradient_points_back_at_the_clean_sample(sign, expected):
    def bowl(t, x):
        return sign * 1e5 * ((x - BACKWARD) ** 2).sum(1)

    assert alignment_loss(bowl, KEY, TIMES, BACKWARD, 0.1) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("size", [0, 1e-6])
def test_a_flat_classifier_gets_a_modest_gradient(size):
    def total(weights):
        return sum(loss(lambda t, x: x @ weights, KEY, TIMES, BACKWARD, FORWARD).values())

    assert np.linalg.norm(jax.grad(total)(size * WEIGHTS)) < 2


def test_only_forward_samples_at_the_last_time_are_clipped():
    times = np.arange(32, dtype=np.float32) % 2
    clipped = np.where(times[:, None] == 1, FORWARD.clip(-1, 1), FORWARD)
    asked = loss(linear, KEY, times, BACKWARD, FORWARD, clip_final=True)
    assert asked == loss(linear, KEY, times, BACKWARD, clipped)
    assert asked != loss(linear, KEY, times, BACKWARD, FORWARD)
