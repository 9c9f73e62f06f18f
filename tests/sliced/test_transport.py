import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmjax import UserError, swf
from mmjax.sliced.transport import MapOptions, fit_maps

RANDOM = np.random.default_rng


def transported(source, target, knots, points=None):
    points = jnp.asarray(source if points is None else points, jnp.float32)
    maps = fit_maps(
        jnp.asarray(source, jnp.float32), jnp.asarray(target, jnp.float32), MapOptions(knots)
    )
    return np.asarray(points + jax.jit(type(maps).__call__)(maps, points))


def pots_map(source, target):
    """Where POT's plan sends each point on average. Points that coincide share their targets."""
    means = len(source) * ot.emd_1d(source, target) @ target
    return np.array([means[source == value].mean() for value in source])


@given(st.integers(0, 999), st.sampled_from([1, 3, 10**6]), st.sampled_from([1, 3, 10**6]))
def test_with_a_knot_for_each_point_it_is_pots_map_ties_included(seed, sources, targets):
    source, target = (RANDOM([seed, n]).integers(0, n, 20) / n for n in (sources, targets))
    np.testing.assert_allclose(transported(source, target, 20), pots_map(source, target), atol=1e-5)


@pytest.mark.parametrize(("n", "m"), [(3_000, 700), (700, 3_000)])
@pytest.mark.parametrize("atom", [0, 0.3, 1])
def test_few_knots_stay_near_pots_map_for_unequal_counts_and_atoms(n, m, atom):
    random = RANDOM(0)
    source = np.where(np.arange(n) < atom * n, 0.5, random.normal(size=n))
    target = np.maximum(random.normal(2, 3, m), 0)
    error = transported(source, target, 64) - pots_map(source, target)
    assert np.sqrt(np.mean(error**2)) < 0.05 * target.std()


def test_new_points_follow_the_closed_form_and_strays_move_as_the_outer_knots():
    random = RANDOM(0)
    source, target = random.normal(size=200_000), random.normal(5, 0.5, 150_000)
    points = np.array([-50, -20, *np.linspace(-2, 2, 9)])
    moved = transported(source, target, 16, points)
    np.testing.assert_allclose(moved[2:], 5 + 0.5 * points[2:], atol=0.02)
    assert moved[1] - moved[0] == pytest.approx(30)


@given(st.integers(0, 999), st.sampled_from([1e-20, 1, 1e6]))
def test_a_map_keeps_order_at_any_scale(seed, scale):
    source, target = scale * RANDOM(seed).standard_cauchy((2, 300)).round(1)
    moved = transported(np.sort(source), target, 16) / scale
    assert np.diff(moved).min() > -1e-5 * np.abs(moved).max() - 1e-3


def test_a_step_is_the_textbook_update_in_blocks_and_under_jit():
    random = RANDOM(0)
    x, data = random.normal(size=(2, 2_300, 6)).astype(np.float32)
    data = data**2
    data[:, 0] = 1  # A constant pixel.
    lines = random.normal(size=(400, 6))
    lines /= np.linalg.norm(lines, axis=1, keepdims=True)
    ranks = (lines @ x.T).argsort().argsort()
    moves = np.take_along_axis(np.sort(lines @ data.T), ranks, 1) - lines @ x.T
    update = 0.5 * 6 / 400 * moves.T @ lines
    given = jnp.asarray(x)
    moved = swf.step(given, data, lines, 0.5)
    assert np.linalg.norm(moved - given - update) < 0.05 * np.linalg.norm(update)
    jitted = jax.jit(swf.step)(x, data, lines, 0.5)
    np.testing.assert_allclose(jitted, moved, atol=1e-4)
    with pytest.raises(UserError, match="Expected the shapes"):
        swf.step(x, data[:, :5], lines)
