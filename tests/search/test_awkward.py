"""Awkward but ordinary data, on which `improve` must never be worse than the plain sampler."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.stats import iqr
from sklearn.datasets import load_breast_cancer

import mmjax
from benchmarks.awkward_problems import ERRORS, TRAITS, Mixture, Problem, c2st, make_problem
from mmjax import swf

KEY, FRESH = jax.random.split(jax.random.key(0))
COUNT = 6_000
# One batch size and solver, so that the problems share their compiled programs.
SMALL = {"key": KEY, "budget": 8, "count": COUNT, "batch_size": 300, "solvers": ["midpoint"]}


def improved_and_plain(problem, examples=COUNT, **options):
    data, cond = problem.training_set(examples)
    found = mmjax.improve(problem.velocity, data, cond=cond, **SMALL | options)
    grid, solver = np.array(found.findings.grid), found.findings.solver
    assert found.cost <= 8
    return found, mmjax.Sampler(problem.velocity, problem.shape, grid, solver)


def excess_c2st(problem, *samplers):
    return [problem.c2st(sampler, COUNT) - 0.5 for sampler in samplers]


@pytest.mark.slow
def test_wrong_weights_are_put_right_whatever_the_scales_and_a_rare_mode_keeps_its_share():
    problem = make_problem(1, "weights", ("rare mode", "scales"), (6,))
    found, plain = improved_and_plain(problem)
    x, rare = np.asarray(found(FRESH, 20_000)), problem.truth
    in_the_mode = np.all(np.abs(x - rare.means[-1]) < 5 * rare.widths[-1], axis=1)
    assert in_the_mode.mean() == pytest.approx(0.005, rel=0.4)
    ours, theirs = excess_c2st(problem, found, plain)
    assert ours < theirs / 4
    assert found.findings.corrected.c2st < found.findings.plain.c2st - 0.05
    assert "C2ST from" in str(found.findings)


@pytest.mark.slow
@pytest.mark.parametrize("error", ["none", "widths"])
def test_outliers_leave_the_rest_of_their_column_alone(error):
    problem = make_problem(2, error, ("outliers",), (6,))
    found, plain = improved_and_plain(problem)
    spreads = (iqr(np.asarray(x), axis=0) for x in (found(FRESH, COUNT), problem.draw(1, COUNT)[0]))
    np.testing.assert_allclose(*spreads, rtol=0.15)
    ours, theirs = excess_c2st(problem, found, plain)
    assert ours < (theirs + 0.02 if error == "none" else theirs / 3)


@pytest.mark.slow
def test_columns_keep_to_a_continuous_condition_and_the_file_gives_the_same_samples(tmp_path):
    problem = make_problem(3, "weights", ("condition",), (6,))
    found, _ = improved_and_plain(problem)
    assert found.corrections
    found.save(tmp_path / "sampler")
    cond = problem.draw(1, COUNT)[1]
    x = found(FRESH, COUNT, cond=cond)
    np.testing.assert_allclose(np.std(x[:, -2:] - cond, axis=0), 0.05, rtol=0.15)
    loaded = mmjax.load(tmp_path / "sampler", problem.velocity)
    np.testing.assert_array_equal(loaded(FRESH, COUNT, cond=cond), x)


@pytest.mark.slow
def test_a_bent_posterior_mean_is_straightened():
    truth = Mixture(np.ones(1), np.zeros((1, 2)), np.full((1, 2), 0.5), np.zeros(()), np.eye(2) / 2)
    problem = Problem(truth, truth._replace(slopes=0.7 * np.eye(2)), (2,), ("condition",))
    found, _ = improved_and_plain(problem)
    for observed in (-1.0, 0.5):
        x = found(FRESH, COUNT, cond=np.float32([observed, observed]))
        np.testing.assert_allclose(x.mean(axis=0), observed / 2, atol=0.05)


def classes_problem():
    problem = make_problem(4, "means", ("classes",), (6,), classes=120)
    one_mode = {"weights": np.ones(1), "means": np.zeros((1, 6)), "widths": np.full((1, 6), 0.3)}
    truth, model = (each._replace(**one_mode) for each in (problem.truth, problem.model))
    return replace(problem, truth=truth, model=model)


def asked_class(problem, x, cond):
    distances = np.linalg.norm(np.asarray(x)[:, None] - problem.truth.shifts, axis=-1)
    return np.mean(distances.argmin(axis=1) == cond)


@pytest.mark.slow
def test_misplaced_classes_among_120_are_moved_and_the_others_stay():
    problem = classes_problem()
    cond = problem.draw(1, COUNT)[1]
    samplers = improved_and_plain(problem)
    ours, theirs = (asked_class(problem, each(FRESH, COUNT, cond=cond), cond) for each in samplers)
    real = asked_class(problem, problem.draw(1, COUNT)[0], cond)
    assert real - ours < (real - theirs) / 2


def test_a_small_table_does_not_choose_a_solver_whose_samples_vary_too_little():
    rows = load_breast_cancer().data
    rows = np.float32((rows - rows.mean(axis=0)) / rows.std(axis=0))
    variances, axes = np.linalg.eigh(np.cov(rows.T))

    def velocity(t, x):
        """To the Gaussian of the table's covariance."""
        return x @ axes * (t * variances - (1 - t)) / ((1 - t) ** 2 + t**2 * variances) @ axes.T

    options = SMALL | {"count": 2_000, "batch_size": 500, "solvers": ["euler", "midpoint"]}
    found = mmjax.improve(velocity, rows, correctors=[], **options)
    assert found.findings.solver == "midpoint"
    assert np.std(found(FRESH, 4_000), axis=0).min() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(8, 8), (100, 1)])
def test_smooth_arrays_of_two_axes_are_fitted_through_a_pyramid(shape):
    noise = np.random.default_rng(0).standard_normal((1_000, *shape), np.float32)
    data = 2 + noise.cumsum(axis=1) / np.float32(np.sqrt(shape[0]))
    flow = swf.fit(data, key=KEY, particles=1_000, directions=3_000)
    assert flow.stages[0].stage.grid < flow.stages[-1].stage.grid
    ones = np.ones((1, data[0].size))
    model = Mixture(np.ones(1), 0 * ones, ones, np.zeros(()), np.zeros(()))
    found = mmjax.improve(Problem(model, model, shape).velocity, data, **SMALL | {"count": 1_200})
    for x in (flow.sample(KEY, 1_000), found(FRESH, 1_000)):
        assert np.corrcoef(x[:, -1, 0], x[:, -2, 0])[0, 1] > 0.8
        assert x.mean() == pytest.approx(2, abs=0.1)


@pytest.mark.slow
@settings(max_examples=4, phases=[Phase.generate])
@given(st.integers(0, 2**16))
def test_no_problem_is_made_worse(seed):
    random = np.random.default_rng(seed)
    shape = [(3,), (2, 3), (2, 1, 2), (2, 1, 2, 2)][random.integers(4)]
    traits = tuple(random.choice(TRAITS, 3, replace=False))
    problem = make_problem(seed, random.choice(ERRORS), traits, shape, random.choice([3, 40]))
    samplers = improved_and_plain(problem, random.choice([600, COUNT]))
    ours, theirs = excess_c2st(problem, *samplers)
    assert ours <= theirs + 0.02


@pytest.mark.slow
def test_a_sliced_flow_keeps_a_rare_mode_beside_outliers_and_scales():
    problem = make_problem(5, "none", ("rare mode", "outliers", "scales"), (6,))
    data, rare = problem.draw(0, 20_000)[0], problem.truth
    x = np.asarray(swf.fit(data, key=KEY, particles=20_000).sample(FRESH, 20_000))
    ours, theirs = (
        np.all(np.abs(rows - rare.means[-1]) < 8 * rare.widths[-1], axis=1).sum()
        for rows in (x, data)
    )
    assert ours == pytest.approx(theirs, rel=0.3)
    assert c2st((x[:COUNT], None), problem.draw(1, COUNT)) < 0.56


def test_a_sliced_flow_keeps_to_120_classes():
    problem = classes_problem()
    data, cond = problem.draw(0, COUNT)
    flow = swf.fit(data, key=KEY, labels=cond, particles=COUNT, directions=120)
    assert asked_class(problem, flow.sample(FRESH, COUNT, labels=cond), cond) > 0.98


def test_a_saved_sliced_flow_keeps_to_known_columns(tmp_path):
    rows = np.hstack(make_problem(3, "none", ("condition",), (6,)).draw(0, COUNT))
    flow = swf.fit(rows, key=KEY, mask=np.arange(8) > 5, particles=COUNT, directions=400)
    flow.save(tmp_path / "flow")
    x = swf.load(tmp_path / "flow").inpaint(FRESH, rows)
    np.testing.assert_allclose(np.std(x[:, 4:6] - rows[:, 6:], axis=0), 0.05, rtol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("traits", [(), ("classes",)])
def test_double_precision_is_corrected_too(float64, traits):
    problem = make_problem(1, "weights", traits, (6,), classes=2)
    assert improved_and_plain(problem, 1_500, count=1_500)[0].corrections


def test_a_sliced_flow_keeps_a_rare_mode_of_images():
    noise = np.random.default_rng(0).standard_normal((COUNT, 4, 4), np.float32)
    data = noise.cumsum(axis=1).cumsum(axis=2) / 3
    data[::250] += 10
    x = swf.fit(data, key=KEY, particles=COUNT).sample(FRESH, 20_000)
    assert np.mean(x.mean(axis=(1, 2)) > 6) == pytest.approx(0.004, rel=0.4)
