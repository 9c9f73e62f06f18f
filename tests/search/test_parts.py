import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mmjax
from mmjax.correctors.affine import fit_affine
from mmjax.correctors.denoiser import denoiser_displacement
from mmjax.metrics.components import fit_components, fit_features
from mmjax.metrics.distances import fit_gaussian, frechet_distance
from mmjax.sampling.cost import count_flops
from mmjax.sliced.pyramid import Stage
from mmjax.sliced.stage import Points, blank_stage, fit_stage
from mmjax.sliced.transport import MapOptions
from mmjax.solvers.grids import fit_grid, polynomial_grid
from tests.helpers import MEAN, STD, Counted, gaussian_velocity

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4_000, 2)).astype(np.float32)


@given(st.integers(1, 40), st.lists(st.floats(-2.5, 2.5), max_size=2))
def test_any_bends_give_a_rising_grid_from_0_to_1(steps, bends):
    grid = polynomial_grid(steps, np.array(bends))
    assert (len(grid), grid[0], grid[-1]) == (steps + 1, 0, 1)
    assert np.all(np.diff(grid) > 0)


def test_a_fitted_grid_is_dense_where_the_velocity_turns():
    def miss(grid):
        x = mmjax.sample(lambda t, x: 0 * x + 6 * t**5, X[:1], times=grid, solver="euler")
        return np.ravel(x - X[:1] - 1)

    grid = fit_grid(miss, 8)
    assert np.diff(grid)[0] > 3 * np.diff(grid)[-1]
    assert abs(miss(grid)[0]) < 2 / 3 * abs(miss(np.linspace(0, 1, 9))[0])


def test_the_multistep_solver_is_exact_for_a_linear_rate_on_any_grid_after_its_first_step():
    flow = Counted(lambda t, x: 0 * x + 2 * t)
    x = mmjax.sample(flow, X[:1], times=[0, 0.1, 0.7, 0.75, 1], solver="ab2")
    np.testing.assert_allclose(x - X[:1], 1 - 0.1**2, atol=1e-6)
    assert flow.times == pytest.approx([0, 0.1, 0.7, 0.75])


def test_the_flows_own_denoiser_is_tweedies():
    moved = X + denoiser_displacement(gaussian_velocity, 0.3, 1.0, X)
    np.testing.assert_allclose(moved, MEAN + STD**2 / (STD**2 + 0.3**2) * (X - MEAN), atol=1e-5)


def test_the_affine_map_matches_moments_along_its_axes_and_only_shifts_the_rest():
    x, y = RANDOM.normal(size=(2, 500, 3))
    y = y @ RANDOM.normal(size=(3, 3)) + 5
    moved = np.asarray(fit_affine(x, y, np.eye(3)[:, :2])(jnp.asarray(x, float)))
    np.testing.assert_allclose(np.cov(moved.T)[:2, :2], np.cov(y.T)[:2, :2], atol=0.02)
    np.testing.assert_allclose(moved.mean(axis=0), y.mean(axis=0), atol=1e-4)
    assert np.std(moved[:, 2] - x[:, 2]) < 1e-5


def test_a_blank_leg_takes_the_arithmetic_of_a_fitted_one():
    images, stage = (
        Points(jnp.asarray(X.reshape(-1, 4, 4, 1)), jnp.arange(500) % 3),
        Stage((2, 2, 1), 2, 3),
    )
    stages = (
        fit_stage(images, images, stage, [0], options=MapOptions(8))[0],
        blank_stage(stage, 3, 8),
    )
    fields = (lambda t, x, classes, leg=leg: leg(Points(x, classes)).x for leg in stages)
    fitted, blank = (count_flops(field, (4, 4, 1), images.classes) for field in fields)
    assert fitted == blank > 0


def test_components_keep_the_widest_directions_and_see_more_than_moments_in_the_plane():
    wide = RANDOM.normal(size=(2_000, 100)) * np.where(np.arange(100) < 64, 3, 0.1)
    assert fit_components(wide)(wide).var(axis=0).sum() == pytest.approx(64 * 9, rel=0.02)
    features, corners = fit_components(X), np.sign(X)
    same, other = (
        frechet_distance(fit_gaussian([features(X[:2_000])]), fit_gaussian([features(rows)]))
        for rows in (X[2_000:], corners[2_000:])
    )
    assert other > 10 * same


def test_the_default_features_see_grain_and_blur_that_the_components_miss():
    random = np.random.default_rng(0)

    def images(count):
        coarse = np.kron(random.normal(size=(count, 8, 8, 1)), np.ones((4, 4, 1)))
        texture = random.normal(size=(count, 32, 32, 1)) * random.uniform(
            0.1, 0.2, (count, 1, 1, 1)
        )
        return coarse + texture, coarse

    (data, _), (other, blurred) = images(1_000), images(1_000)
    grainy = other + 0.3 * random.normal(size=other.shape)

    def fds(features):
        real = fit_gaussian([features(data)])
        sets = other, blurred, grainy
        return np.array([frechet_distance(fit_gaussian([features(x)]), real) for x in sets])

    blind, seeing = fds(fit_components(data)), fds(fit_features(data))
    assert max(blind) < 1.2 * blind[0]
    assert min(seeing[1:]) > 2 * seeing[0]
