"""The check between two sets of samples, with no search: each harm is made by hand."""

import numpy as np
import pytest

import mmjax
from benchmarks import awkward_problems
from mmjax.data.dataset import Dataset, Source
from mmjax.data.splits import split_source
from mmjax.evaluation.check import Check, Gain
from mmjax.evaluation.evaluator import Evaluator, fd_of
from mmjax.evaluation.examples import Examples
from mmjax.metrics.scaling import fit_scaling, is_spatial, robust_spread
from mmjax.search.problem import make_problem
from mmjax.sliced.conditions import fit_conditions

PROBLEM = awkward_problems.make_problem(0, "none", ("rare mode", "condition"), (6,))
RIGHT = Examples(*PROBLEM.draw(1, 6_000))
# So far off in one column that any sampler without this error has a large gain in FD.
SHIFTED = RIGHT._replace(x=RIGHT.x + np.float32([0.5, 0, 0, 0, 0, 0]))


def check_for(data, validation, features=None):
    return Check(Evaluator(Examples(*data), Examples(*validation), features, 10_000))


@pytest.fixture(scope="module")
def objection():
    check = check_for(PROBLEM.draw(2, 6_000), PROBLEM.draw(3, 2_000))
    shifted = check.measure(SHIFTED)

    def against(x, baseline=None):
        baseline = check.measure(RIGHT._replace(x=baseline)) if baseline is not None else shifted
        return check.compare(check.measure(RIGHT._replace(x=x)), baseline).objection

    return against


def test_right_samples_pass_and_others_of_the_same_distribution_gain_nothing(objection):
    assert objection(RIGHT.x) == ""
    shuffled = np.hstack([RIGHT.x[::-1, :4], RIGHT.x[:, 4:]])
    assert "within the error" in objection(shuffled, RIGHT.x)


def test_a_gain_that_loses_a_rare_mode_fails(objection):
    x, rare = RIGHT.x.copy(), RIGHT.x[:, 0] > 6
    x[rare, :4] = x[~rare][: rare.sum(), :4]
    assert "loses a region" in objection(x)


def test_a_gain_that_loosens_a_condition_fails(objection):
    x = RIGHT.x.copy()
    x[:, -1] += 0.03 * np.random.default_rng(0).normal(size=len(x))
    assert "marginal" in objection(x)


def test_a_gain_that_keeps_every_marginal_and_breaks_their_dependence_fails(objection):
    x = RIGHT.x.copy()
    x[:, :4] = np.random.default_rng(0).permuted(x[:, :4], axis=0)
    assert "classifier" in objection(x, RIGHT.x + np.float32([0.2, 0, 0, 0, 0, 0]))


def test_the_next_candidate_is_chosen_where_the_first_fails():
    data, held, right = np.random.default_rng(0).standard_normal((3, 2_000, 3), np.float32)
    check = check_for((data,), (held,))
    plain, narrow, half, whole = (
        check.measure(Examples(right * np.float32([1, 1, scale]) + np.float32([shift, 0, 0])))
        for shift, scale in [(2, 1), (0, 0.5), (1, 1), (0, 1)]
    )
    assert narrow.scores.fd < half.scores.fd
    assert check.choose([narrow], plain) is None
    assert check.choose([narrow, half], plain) == 1
    assert check.choose([narrow, half, whole], plain) == 2


def test_a_lower_c2st_is_a_gain_only_where_the_baseline_is_told_from_real_data():
    data, held, x = np.split(
        np.random.default_rng(0).standard_normal((3_000, 3), "f4"), [850, 1_000]
    )
    check = check_for((data,), (held,))
    right = check.measure(Examples(x))

    def scoring(c2st):
        return right._replace(scores=right.scores._replace(c2st=c2st))

    # With 150 held-out examples, the standard error by chance is 0.02.
    assert not check.passes(scoring(0.5), scoring(0.55))
    assert check.passes(scoring(0.5), scoring(0.6))


def test_a_gain_in_fd_that_is_bought_with_blur_fails():
    random = np.random.default_rng(0)
    coarse = np.kron(random.normal(size=(3, 600, 4, 4, 1)), np.ones((4, 4, 1)))
    texture = random.normal(size=coarse.shape) * random.uniform(0.1, 0.3, (3, 600, 1, 1, 1))
    data, held, other = np.float32(coarse + texture)
    check = check_for((data,), (held,))
    sets = other, other + 1, np.float32(coarse[2] + 0.7 * texture[2])
    real, shifted, blurred = (check.measure(Examples(x)) for x in sets)
    assert blurred.scores.fd < shifted.scores.fd / 2
    assert not check.compare(real, shifted).objection
    assert "harms fine detail" in check.compare(blurred, shifted).objection


def jackknifed_gain(reference, first, second):
    def gain(keep):
        ours, theirs, real = (rows[keep[: len(rows)]] for rows in (first, second, reference))
        return fd_of(ours, real) - fd_of(theirs, real)

    folds = np.arange(len(first)) % 10
    return gain(folds >= 0), Gain.of(
        gain(folds >= 0), np.array([gain(folds != n) for n in range(10)])
    )


def test_the_error_bar_is_the_spread_of_the_gain_over_fresh_draws():
    draws = np.random.default_rng(0).normal(size=(200, 2, 100, 2))
    gains = [jackknifed_gain(real, noise + 1, noise + 0.5)[1] for real, noise in draws]
    values, errors = np.transpose(gains)
    assert np.mean(errors) == pytest.approx(np.std(values), rel=0.15)


def test_few_validation_rows_do_not_favour_samples_that_vary_too_little():
    random = np.random.default_rng(0)
    real, noise = random.normal(size=(60, 30)), random.normal(size=(2_000, 30))
    naive, corrected = jackknifed_gain(real, noise, 0.9 * noise)
    assert naive > 0 > corrected.value


def test_repeats_stay_on_one_side_of_every_split_and_a_point_mass_is_on_all():
    distinct = np.random.default_rng(0).standard_normal((300, 2), np.float32)
    rows = np.vstack([np.tile(distinct, (7, 1)), np.zeros((900, 2), np.float32)])
    given = {"source_cond": None, "source": None, "count": 9_999, "batch_size": 1, "seed": 0}
    flow = mmjax.Flow(lambda t, x: x)
    problems = (
        make_problem(flow, Examples(rows), validation=v, **given)[0]
        for v in (None, rows[:50], rows + 0)
    )
    of_a_run = [part[:] for part in split_source(Source(Dataset(rows)))]
    for parts in [of_a_run, *([p.data.x, p.validation.x] for p in problems)]:
        values = [set(part[:, 0].tolist()) - {0} for part in parts]
        assert sum(map(len, values)) == len(set().union(*values)) == 300
        assert min(map(len, values)) > 25
    assert all(np.mean(part[:, 0] == 0) == pytest.approx(0.3, abs=0.1) for part in of_a_run)


def test_scaling_ignores_outliers_and_units_and_is_inverted_exactly():
    random = np.random.default_rng(0)
    x = np.c_[random.normal(size=(5_000, 2)) * [1e-4, 30], random.random(5_000) < 0.01]
    x[:5, 1] = 1e6
    np.testing.assert_allclose(robust_spread(x), [1e-4, 30, 1], rtol=0.05)
    z = (scaling := fit_scaling(x)).encode(x)
    assert np.abs(z).max() < 50
    np.testing.assert_allclose(scaling.decode(z), x, rtol=1e-6, atol=1e-9)


def test_only_arrays_whose_neighbours_are_alike_are_spatial():
    noise = np.random.default_rng(0).normal(size=(200, 100, 1))
    assert (is_spatial(noise), is_spatial(noise.cumsum(axis=1))) == (False, True)


@pytest.mark.parametrize("columns", [1, 5])
def test_discrete_data_keeps_all_its_values_on_both_sides(columns):
    values = 62 if columns == 1 else 2
    rows = np.random.default_rng(0).integers(values, size=(20_000, columns)).astype(np.float32)
    for part in Examples(rows).split(20_000):
        assert len(np.unique(part.x, axis=0)) == values**columns


def test_heavy_repeats_do_not_blind_the_trees():
    distinct, noise = np.random.default_rng(0).standard_normal((2, 150, 3), np.float32)
    check = check_for(*Examples(np.tile(distinct, (120, 1))).split(20_000))
    assert check.measure(Examples(noise + 10)).scores.c2st > 0.95


def test_a_flag_does_not_hide_a_broken_dependence_from_the_trees():
    random = np.random.default_rng(0)

    def draw(noise=0.0, shift=0.0):
        x, flag = random.normal(size=3_000), random.integers(2, size=3_000)
        rows = np.c_[x + shift, np.sin(4 * x), flag + noise * random.normal(size=3_000)]
        return rows.astype(np.float32)

    check, broken = check_for((draw(),), (draw(),)), draw(0.02)
    random.shuffle(broken[:, 1])
    measured = (check.measure(Examples(x)) for x in (broken, draw(0.02, 0.03)))
    assert "classifier" in check.compare(*measured).objection


def test_whole_numbers_that_seldom_repeat_are_continuous_conditions_and_are_not_stored():
    random = np.random.default_rng(0)
    counts = random.integers(3_000, size=(3, 2_000))
    rows = np.float32(counts[..., None] / 1_000 + 0.1 * random.normal(size=(3, 2_000, 2)))
    check = check_for((rows[0], counts[0]), (rows[1], counts[1]))
    assert check.measure(Examples(rows[2], counts[2][::-1])).scores.c2st > 0.8
    assert not len(fit_conditions(counts[0]).labels)


def test_with_continuous_conditions_a_nearly_right_baseline_is_kept():
    check = check_for(PROBLEM.draw(2, 500), PROBLEM.draw(3, 500))
    right, shifted = (check.measure(each.take(slice(500))) for each in (RIGHT, SHIFTED))

    def objection(c2st):
        def scoring(measured, c2st):
            return measured._replace(scores=measured.scores._replace(c2st=c2st))

        return check.compare(scoring(right, 0.5), scoring(shifted, c2st)).objection

    assert objection(0.56) == ""
    assert "too near the data" in objection(0.54)
