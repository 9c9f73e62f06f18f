import itertools

import jax
import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmjax.flows import couplings
from mmjax.flows.loss import flow_matching_loss
from tests.helpers import MEAN, STD, gaussian_velocity

KEY = jax.random.key(0)
exact = jax.jit(couplings.exact)
sinkhorn = jax.jit(couplings.sinkhorn)


def cost(noise, data):
    return ((noise - data) ** 2).sum()


def clouds(seed, count, size):
    return np.random.default_rng(seed).normal(size=(2, count, size)).astype(np.float32)


def test_a_three_cycle_is_not_confused_with_its_inverse():
    data = np.arange(6.0)[:, None]
    assert exact(KEY, data[[1, 2, 0, 3, 4, 5]], data).tolist() == [2, 0, 1, 3, 4, 5]


@given(st.integers(0, 2**16), st.sampled_from([0, 1000]))
def test_exact_matching_has_the_brute_force_cost(seed, offset):
    noise, data = clouds(seed, 6, 2)
    partners = np.asarray(exact(KEY, noise, data + offset))
    best = min(cost(noise[list(order)], data) for order in itertools.permutations(range(6)))
    assert sorted(partners) == list(range(6))
    assert cost(noise[partners], data) == pytest.approx(best, rel=1e-3)


def test_sinkhorn_draws_from_the_plan_that_pot_finds():
    noise, data = clouds(0, 5, 2)
    costs = ot.dist(data, noise).astype(float)
    centred = costs - costs.mean(0) - costs.mean(1, keepdims=True) + costs.mean()
    plan = ot.sinkhorn(ot.unif(5), ot.unif(5), costs, 0.5 * centred.std())
    draws = jax.vmap(lambda key: sinkhorn(key, noise, data, 0.5))(jax.random.split(KEY, 4000))
    np.testing.assert_allclose(np.eye(5)[draws].mean(0), 5 * plan, atol=0.03)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_sinkhorn_keeps_most_of_the_exact_gain_at_any_scale(scale):
    noise, data = scale * clouds(1, 64, 16)
    gains = [cost(noise, data) - cost(noise[f(KEY, noise, data)], data) for f in (sinkhorn, exact)]
    assert gains[0] == pytest.approx(gains[1], rel=0.05)


def test_sinkhorn_with_a_tiny_epsilon_gives_the_exact_matching():
    noise, data = clouds(1, 64, 16)
    np.testing.assert_array_equal(sinkhorn(KEY, noise, data, 1e-9), exact(KEY, noise, data))


@pytest.mark.parametrize(("name", "sorts"), [("independent", False), ("exact", True)])
def test_the_loss_moves_only_the_noise_so_each_example_keeps_its_conditions(name, sorts):
    data, noises = clouds(2, 16, 1)[0], []

    def told_each_example(t, x):
        velocity = (data - x) / (1 - t[:, None])
        noises.append(data - velocity)
        return velocity

    loss = flow_matching_loss(told_each_example, KEY, data, coupling=couplings.COUPLINGS[name])
    assert loss["flow_matching"] == pytest.approx(0, abs=1e-6)
    # On a line, optimal transport pairs by rank.
    assert np.array_equal(noises[0].argsort(0), data.argsort(0)) == sorts


def test_the_true_velocity_has_the_closed_form_loss():
    data = MEAN + STD * clouds(3, 200_000, 1)[0]
    loss = flow_matching_loss(
        lambda t, x: gaussian_velocity(t[:, None], x), KEY, data, coupling=couplings.independent
    )
    # Var(x1 - x0 | x_t) = STD² / ((1 - t)² + t²·STD²), whose integral is STD·π/2.
    assert loss["flow_matching"] == pytest.approx(STD * np.pi / 2, rel=0.02)
