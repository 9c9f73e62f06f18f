"""The fitted solver, on flows whose marginals are Gaussian and known."""

import json
import logging
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import mmjax
from mmjax import moments
from mmjax.correctors.gaussian import SeparableGaussian
from mmjax.evaluation import natural_images
from mmjax.evaluation.check import Check
from mmjax.evaluation.evaluator import Evaluator
from mmjax.evaluation.examples import Examples
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.baselines import Baselines, most_steps
from mmjax.search.problem import Counts, Problem
from mmjax.search.solver_family import SolverFamily
from mmjax.search.solver_fit import SharedNoiseSolver, State, gauss_newton_step
from mmjax.search.trials import SharedNoise, read_trials
from mmjax.solvers.adams_bashforth import FittedAdamsBashforth
from mmjax.storage.store import Store
from tests.helpers import MEAN, STD, gaussian_path, gaussian_velocity

KEY, FRESH = jax.random.split(jax.random.key(0))
FLOW = mmjax.Flow(gaussian_velocity, shape=(2,), flops=1e8)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def photographs(count, side=32, seed=0):
    """Smooth images whose three channels correlate."""
    x = normal(count, side, side, 1, seed=seed) + 0.3 * normal(count, side, side, 3, seed=seed + 1)
    return gaussian_filter(x, (0, 2, 2, 0))


def problem_of(flow, source=None):
    data = Examples(MEAN + STD * normal(500, 2))
    return Problem(flow, data, data, source or SourceDistribution(), Counts(0, 0, 0), 64, seed=0)


def test_fitted_weights_change_ab2_by_the_stated_formula():
    x0, (t, after) = normal(4, 2), (0.4, 0.9)
    solve = partial(mmjax.sample, gaussian_velocity, x0, times=[0, t, after])
    x = mmjax.sample(gaussian_velocity, x0, times=[0, t], solver="euler")
    v, ab2 = gaussian_velocity(t, x), solve(solver="ab2")
    change = 0.3 * (x + (1 - t) * v) - 0.2 * (x - t * v)
    expected = ab2 + 0.7 * (ab2 - solve(solver="euler")) + (after - t) * change
    fitted = FittedAdamsBashforth(np.array([[0, 0, 0], [0.7, 0.3, 0.2]]))
    np.testing.assert_allclose(solve(solver=fitted), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_the_gaussian_start_has_the_moments_of_the_path(shape):
    root = np.kron(normal(2, 2, seed=1), normal(3, 3, seed=2))
    data, t = (5 + normal(50_000, 6) @ root).reshape(-1, *shape), 0.3
    params = SeparableGaussian.fit(data).start(t, noise_scale=0.8)
    # The map is affine, so its values at 0 and at the unit vectors give its moments.
    noise = 0.8 * np.eye(7, 6, -1).reshape(7, *shape)
    mean, *rows = (noise + moments.displacement(params, noise)).reshape(7, 6)
    np.testing.assert_allclose(mean, 5 * t, atol=0.02)
    covariance = t**2 * root.T @ root + (1 - t) ** 2 * np.eye(6)
    np.testing.assert_allclose((rows - mean).T @ (rows - mean), covariance, rtol=0.03, atol=0.03)


def test_a_class_starts_at_its_own_mean_unless_it_is_too_rare_or_unknown():
    # The last class is one example, 40 times.
    labels = np.repeat([3, 7, 9], [2_000, 2_000, 40])
    data = np.vstack([4 + 0.1 * normal(2_000, 2), 0.1 * normal(2_000, 2) - 4, np.ones((40, 2))])
    params = SeparableGaussian.fit(data, labels).start(0.5)
    start = mmjax.CORRECTORS["moments"]().build(params, FLOW)
    moves = start(0.5, jnp.zeros((4, 2)), jnp.array([3, 7, 9, 5]))
    np.testing.assert_allclose(moves[:, 0], [2, -2, 0, 0], atol=0.05)
    noise = normal(2_000, 2, seed=1)
    without_class = noise + start(0.5, noise, np.full(2_000, -1))
    assert without_class.std() > 1.5
    assert (noise + start(0.5, noise, np.full(2_000, 3))).std() == pytest.approx(0.5, abs=0.03)


def test_fewer_rows_than_columns_leave_no_principal_components_that_would_reveal_them():
    assert not SeparableGaussian.fit(normal(20, 30)).basis
    assert SeparableGaussian.fit(normal(60, 30)).basis


def test_a_fitted_solver_inverts_to_noise_and_exports_no_times_of_its_own(tmp_path):
    family = SolverFamily.within(problem_of(FLOW), 8)[0]
    spec, correctors = family.sampler(0.3 * normal(family.size).astype(float))
    sampler = spec.build(FLOW, (2,), SourceDistribution(), correctors)
    x0 = normal(8, 2)
    np.testing.assert_allclose(sampler.invert(MEAN + STD * x0), x0, atol=0.1)
    sampler.export(tmp_path)
    assert list(json.loads((tmp_path / "schedule.json").read_text())) == ["_class_name"]


def test_band_gains_scale_the_weakest_and_the_strongest_component_about_the_mean():
    data = 3 + normal(5_000, 2) * np.float32([0.1, 10])
    params = SeparableGaussian.fit(data).filter(np.log([2, 1, 1, 0.5]))
    moved = data + moments.displacement(params, data)
    np.testing.assert_allclose(moved.std(axis=0) / data.std(axis=0), [2, 0.5], rtol=0.01)
    np.testing.assert_allclose(moved.mean(axis=0), data.mean(axis=0), atol=0.02)


@given(st.integers(1, 12), st.floats(0, 30), st.integers(0, 100))
def test_any_changes_give_increasing_times_and_a_record_that_reads_back(budget, size, seed):
    for family in SolverFamily.within(problem_of(FLOW), budget):
        spec, _ = family.sampler(size * normal(family.size, seed=seed).astype(float))
        assert (spec.steps, spec.times[0] > 0, spec.times[-1]) == (budget, family.gaussian_start, 1)
        assert np.all(np.diff(np.float32(spec.times)) > 0)
        assert SamplerSpec.from_record(spec.record()) == spec


def test_there_is_no_gaussian_start_from_given_points_or_if_it_would_cost_a_step():
    (given_points,) = SolverFamily.within(problem_of(FLOW, SourceDistribution(normal(9, 2))), 4)
    (cheap,) = SolverFamily.within(problem_of(mmjax.Flow(gaussian_velocity)), 4)
    for family, corrections in [(given_points, ["band_gains"]), (cheap, [])]:
        assert list(family.sampler(np.zeros(family.size))[1]) == corrections


def test_shared_velocities_give_the_samplers_own_samples_with_fewer_calls():
    calls = []

    def counted(t, x):
        jax.debug.callback(lambda: calls.append(1))
        return gaussian_velocity(t, x)

    problem = problem_of(mmjax.Flow(counted, flops=1e8))
    family = SolverFamily.within(problem, 4)[0]
    solver, changes = SharedNoiseSolver(family, "noise", 8), normal(family.size).astype(float)
    solver.samples(changes)
    # The time of the last step.
    changes[3] += 1
    samples = solver.samples(changes).x
    assert len(calls) == 4 + 1
    spec, correctors = family.sampler(changes)
    expected = SharedNoise(problem, correctors, "noise", 8).states(spec)
    np.testing.assert_allclose(samples, expected, atol=1e-5)


def test_gauss_newton_steps_reach_the_least_squares_solution():
    jacobian, target, state = normal(3, 10), normal(10, seed=1), State.initial(3)
    for number in range(8):
        residuals = state.changes @ jacobian - target + 0.1 * normal(32, 10, seed=2 + number)
        state = gauss_newton_step(state, number, residuals, np.tile(jacobian, (32, 1, 1)))
    np.testing.assert_allclose(state.changes, np.linalg.lstsq(jacobian.T, target)[0], atol=0.03)


@pytest.mark.slow
def test_two_fitted_steps_match_the_data_and_are_resumed_and_saved(tmp_path):
    data = MEAN + STD * normal(2_000, 2)
    options = {"key": KEY, "budget": 2, "count": 1_000, "solvers": ["ab2"], "workdir": tmp_path}
    improve = partial(mmjax.improve, FLOW, data, correctors=[], fit_solver=True, **options)
    sampler = improve()
    x = sampler(FRESH, 4_000)
    assert abs(mmjax.Sampler(FLOW, (2,), np.linspace(0, 1, 3), "ab2")(FRESH, 500).std() - STD) > 0.1
    assert (x.mean(), x.std(), sampler.cost) == pytest.approx((MEAN, STD, 2), abs=0.04)

    (last_round,) = tmp_path.glob("*/solver-7.safetensors")
    last_round.unlink()
    assert improve().spec == sampler.spec
    sampler.save(tmp_path / "sampler")
    np.testing.assert_array_equal(mmjax.load(tmp_path / "sampler", FLOW)(FRESH, 4_000), x)


def test_only_colour_images_that_are_large_enough_count_as_natural():
    images = photographs(8)
    assert natural_images.are_natural_images(images)
    fields = gaussian_filter(normal(8, 32, 32, 3), (0, 2, 2, 0))
    for other in (images[:, :16], images[..., :1], fields, normal(8, 32, 32, 1).repeat(3, axis=3)):
        assert not natural_images.are_natural_images(other)


def test_without_the_hub_natural_images_are_compared_in_pixels(monkeypatch, caplog):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with caplog.at_level(logging.WARNING):
        assert natural_images.pretrained_network(FLOW, photographs(8), 8) is None
    assert "compared in pixels" in caplog.text


def test_with_a_network_the_check_asks_for_a_gain_in_its_kid():
    def measured(network):
        data, held, real = (Examples(normal(400, 2, seed=seed)) for seed in range(3))
        check = Check(Evaluator(data, held, None, 400, network=network))
        return check.compare(
            check.measure(real), check.measure(Examples(real.x + np.float32([1, 0])))
        )

    assert measured(lambda x: x[:, None, :1]).objection == ""
    assert measured(lambda x: x[:, None, 1:]).objection == "its gain is within the error"


def test_of_a_costly_flow_only_euler_and_the_two_most_accurate_solvers_are_scored(tmp_path):
    problem = problem_of(mmjax.Flow(gaussian_velocity, flops=1e10))
    problem = replace(problem, counts=Counts(32, 32, 32))
    baselines = Baselines(problem, Evaluator(problem.data, problem.data, None, 64), Store(tmp_path))
    solvers, x0 = ["euler", "heun", "ab2", "midpoint"], normal(64, 2)

    def error(solver):
        x = mmjax.sample(gaussian_velocity, x0, solver=solver, steps=most_steps(solver, 4, 1))
        return np.abs(x - gaussian_path(1, x0)).mean()

    ranked = baselines.ranked(solvers, 4)
    assert {spec.solver for spec in ranked} == {"euler", *sorted(solvers, key=error)[:2]}
    assert len(read_trials(tmp_path / "baselines")) == 3
