import itertools

import jax
import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from mmjax.flows.couplings import COUPLINGS, couple, exact, sinkhorn
from mmjax.flows.paths import flow_matching_loss
from tests.helpers import MEAN, STD, gaussian_velocity

KEY = jax.random.key(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def cost(noise, data):
    return ((noise - data) ** 2).sum()


def clouds(seed, count, size):
    return np.random.default_rng(seed).normal(size=(2, count, size)).astype(np.float32)


def test_a_three_cycle_is_not_confused_with_its_inverse():
    data = np.arange(6.0)[:, None]
    assert exact(None, data[[1, 2, 0, 3, 4, 5]], data).tolist() == [2, 0, 1, 3, 4, 5]


@given(st.integers(0, 2**16), st.sampled_from([0, 1000]))
def test_exact_matching_has_the_brute_force_cost(seed, offset):
    noise, data = clouds(seed, 6, 2)
    partners = exact(None, noise, data + offset)
    best = min(cost(noise[list(order)], data) for order in itertools.permutations(range(6)))
    assert sorted(partners) == list(range(6))
    assert cost(noise[partners], data) == pytest.approx(best, rel=1e-3)


def test_sinkhorn_draws_from_the_plan_that_pot_finds(rng):
    noise, data = clouds(0, 5, 2)
    costs = ot.dist(data, noise).astype(float)
    centred = costs - costs.mean(0) - costs.mean(1, keepdims=True) + costs.mean()
    plan = ot.sinkhorn(ot.unif(5), ot.unif(5), costs, 0.5 * centred.std())
    draws = [sinkhorn(rng, noise, data, 0.5) for _ in range(4000)]
    np.testing.assert_allclose(np.eye(5)[draws].mean(0), 5 * plan, atol=0.03)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_sinkhorn_keeps_most_of_the_exact_gain_at_any_scale(rng, scale):
    noise, data = scale * clouds(1, 64, 16)
    gains = [cost(noise, data) - cost(noise[f(rng, noise, data)], data) for f in (sinkhorn, exact)]
    assert gains[0] == pytest.approx(gains[1], rel=0.05)


def test_sinkhorn_with_a_tiny_epsilon_gives_the_exact_matching(rng):
    noise, data = clouds(1, 64, 16)
    np.testing.assert_array_equal(sinkhorn(rng, noise, data, 1e-9), exact(rng, noise, data))


@pytest.mark.parametrize("name", COUPLINGS)
def test_only_the_noise_moves_so_each_example_keeps_its_conditions(rng, name):
    data = 5 + clouds(2, 256, 1)[0]
    data.flags.writeable = False
    noise = couple(rng, rng.normal(size=data.shape), data, coupling=name)
    assert (noise.mean(), noise.std()) == pytest.approx((0, 1), abs=0.2)
    # On a line, optimal transport pairs by rank.
    correlation = np.corrcoef(noise[:, 0], data[:, 0])[0, 1]
    assert correlation == pytest.approx(0 if name == "independent" else 1, abs=0.15)


def test_the_noise_paired_with_each_class_is_still_standard_normal(rng):
    noise, data = clouds(4, 512, 1)
    labels = np.arange(512) % 2
    data += np.where(labels, 5, -5)[:, None]
    assert couple(rng, noise, data)[labels == 1].mean() > 0.7
    paired = couple(rng, noise, data, labels)
    for rows in (labels == 0, labels == 1):
        assert (paired[rows].mean(), paired[rows].std()) == pytest.approx((0, 1), abs=0.15)
        assert np.corrcoef(paired[rows, 0], data[rows, 0])[0, 1] > 0.98


def test_the_true_velocity_has_the_closed_form_loss():
    noise, data = clouds(3, 200_000, 1)
    loss = flow_matching_loss(
        lambda t, x: gaussian_velocity(t[:, None], x), KEY, noise, MEAN + STD * data
    )
    # Var(x1 - x0 | x_t) = STD² / ((1 - t)² + t²·STD²), whose integral is STD·π/2.
    assert loss == pytest.approx(STD * np.pi / 2, rel=0.02)


@given(
    st.integers(101, 160), st.integers(1, 5), st.sampled_from([0, 1e-12, 1, 1e12]), st.booleans()
)
def test_a_large_batch_has_the_least_cost_at_any_scale_and_with_outliers(count, size, scale, wild):
    random = np.random.default_rng(count)
    noise = random.standard_normal((count, size), np.float32)
    data = np.float32(scale * (random.standard_cauchy if wild else random.random)((count, size)))
    costs = -data.astype(float) @ noise.T
    partners = exact(random, noise, data)
    assert sorted(partners) == list(range(count))
    least = costs[linear_sum_assignment(costs)].sum()
    assert costs[range(count), partners].sum() == pytest.approx(least, rel=1e-5)
