import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import mmjax
from mmjax.evaluation.diagnosis import bounds_beside_exact, exact_w2, marginal_distances

TIMES = np.linspace(0, 1, 5)
NOISE = np.random.default_rng(0).normal(size=(40, 2)).astype(np.float32)
SHIFT = np.float32([3, 4])


def linear(matrix, t, x):
    return x @ matrix


def pull(t, x):
    return -jnp.ones_like(x) * SHIFT / 5


def measured(matrix, alphas):
    """The forward paths start SHIFT away from the backward ones."""
    velocity = Partial(linear, jnp.asarray(matrix, float))
    corrections = tuple(mmjax.Correction(n, pull, alpha) for n, alpha in enumerate(alphas))
    sampler = mmjax.Sampler(velocity, (2,), TIMES, "rk4", corrections)
    paths = (mmjax.forward_marginals(velocity, x, times=TIMES) for x in (NOISE + SHIFT, NOISE))
    return bounds_beside_exact(sampler, *map(np.asarray, paths), jax.random.key(0))


def test_the_papers_two_examples():
    times, e = [0, 0.5, 1], np.e
    assert mmjax.additive_bound(3, 2, times, [1, 0.5])[-1] == pytest.approx(2 * e**2 - 0.5 * e)
    assert mmjax.multiplicative_bound(3, 2, times, [0.5, 0.2])[-1] == pytest.approx(1.2 * e**2)
    assert mmjax.growth_bound(3, 2, [0.5, 1]) == pytest.approx([3, 3 * e])


def test_every_bound_is_attained_by_a_flow_that_only_stretches():
    found = measured(0.8 * np.eye(2), [1, 0, 2, 0])
    assert found["lipschitz"] == pytest.approx(0.8)
    np.testing.assert_allclose(
        [found["plain"], found["lemma"]], [5 * np.exp(0.8 * TIMES)] * 2, 1e-4
    )
    assert found["corrected"][-1] == pytest.approx(4 * np.exp(0.8) - 2 * np.exp(0.4), rel=1e-4)
    for name in ("additive", "multiplicative"):
        np.testing.assert_allclose(found[name], found["corrected"], rtol=1e-4)


@given(st.lists(st.floats(-1, 1), min_size=4, max_size=4), st.floats(0.1, 1))
def test_the_bounds_hold_for_any_linear_flow(entries, alpha):
    found = measured(np.reshape(entries, (2, 2)), [alpha, 0, alpha, alpha])
    assert found["lipschitz"] == pytest.approx(
        np.linalg.norm(np.reshape(entries, (2, 2)), 2), abs=1e-5
    )
    pairs = [("plain", "lemma"), ("corrected", "additive"), ("corrected", "multiplicative")]
    for exact, bound in pairs:
        assert np.all(np.array(found[exact]) <= np.array(found[bound]) + 1e-3)


def test_exact_w2_is_pots():
    other = NOISE[::-1] ** 2
    assert exact_w2(NOISE, other) ** 2 == pytest.approx(
        ot.emd2([], [], ot.dist(NOISE, other)), 1e-5
    )


def test_the_distance_between_marginals_is_set_beside_chance():
    forward, backward = np.random.default_rng(0).normal(size=(2, 2, 4_000, 1))
    distances, chance = marginal_distances(forward, backward + np.reshape([0, 2], (2, 1, 1)))
    assert distances == pytest.approx([0, 2], abs=0.1)
    assert max(chance) < 0.1
