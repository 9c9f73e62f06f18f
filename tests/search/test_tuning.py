from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmjax import Sampler
from mmjax.search.strategies import SEARCHES, Search
from mmjax.search.trials import Entry, Trials, read_trials, with_plan
from mmjax.search.tuning import tune
from tests.helpers import Counted

KEY = jax.random.key(0)
PLAIN = Sampler(lambda t, x: jnp.sin(x + t), (1,), np.linspace(0, 1, 4), "euler")
STILL = Sampler(lambda t, x: 0 * x, (1,), np.linspace(0, 1, 4), "euler")


def trials(folder, corrector, sampler=STILL, target=0.5):
    def judge(batches):
        return float((np.concatenate(list(batches)).mean() - target) ** 2)

    options = {"key": KEY, "count": 1000, "batch_size": 300, "path": folder / "trials.json"}
    return Trials(sampler, {"h": corrector}, judge, **options)


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_it_finds_the_useful_time_and_alpha_at_any_scale(tmp_path, size):
    def right_only_at_step_two(t, x):
        return size * jnp.where(abs(t - 2 / 3) < 0.01, 1.0, -1.0) * jnp.ones_like(x)

    ((entry,),) = tune(trials(tmp_path, right_only_at_step_two), "h", range(4), (), most=1)
    assert entry.step == 2
    assert entry.alpha * size == pytest.approx(0.5 - float(STILL(KEY, 1000).mean()), rel=0.2)


@pytest.mark.parametrize("shift", [-1.0, 0.0])
def test_no_correction_wins_over_a_harmful_or_idle_one(tmp_path, shift):
    useless = trials(tmp_path, lambda t, x: shift + 0 * x)
    assert list(tune(useless, "h", range(4), (0.1,), most=3)) == []


def test_a_harmful_corrector_is_turned_round_if_negative_alphas_are_allowed(tmp_path):
    harmful = trials(tmp_path, lambda t, x: 0 * x - 1)
    ((entry,),) = tune(harmful, "h", [3], (), most=1, negative_alphas=True)
    assert entry.alpha == pytest.approx(float(STILL(KEY, 1000).mean()) - 0.5, rel=0.2)


def test_a_correction_that_helps_only_when_small_is_found(tmp_path):
    target = float(STILL(KEY, 1000).mean()) + 0.004
    ((entry,),) = tune(trials(tmp_path, lambda t, x: 1 + 0 * x, target=target), "h", [3], (), 1)
    assert entry.alpha == pytest.approx(0.004, rel=0.2)


def test_noise_is_chosen_where_it_helps(tmp_path):
    convex = trials(tmp_path, lambda t, x: x**2, target=100)
    ((entry,),) = tune(convex, "h", [1], (0.5, 2.0), most=1)
    assert entry.beta == 2.0


@pytest.mark.parametrize("solver", ["euler", "ab2"])
@pytest.mark.parametrize("steps", [(2, 0, 2), (3, 1, 3)])
def test_a_trial_from_a_shared_prefix_scores_what_the_sampler_makes(tmp_path, solver, steps):
    def corrector(t, x):
        return jnp.cos(x)

    plain = replace(PLAIN, solver=solver)
    plan = tuple(
        Entry("h", *entry) for entry in zip(steps, (0.3, 0.5, 0.1), (0.2, 0.4, 0.3), strict=True)
    )
    samples = with_plan(plain, {"h": corrector}, plan)(KEY, 1000)
    for changed in range(4):
        score = trials(tmp_path / str(changed), corrector, plain).score(plan, changed)
        assert score == pytest.approx((float(samples.mean()) - 0.5) ** 2, rel=1e-4)


def test_scores_are_kept_for_a_resumed_search_and_divergence_is_just_a_bad_one(tmp_path):
    corrector = Counted(lambda t, x: 1e10 * x)
    plans = [(Entry("h", 3, alpha),) for alpha in (1e-10, 1e30)]
    scores = [trials(tmp_path, corrector).score(plan) for plan in plans]
    calls = len(corrector.times)
    assert np.isfinite(scores).tolist() == [True, False]
    assert [trials(tmp_path, corrector).score(plan) for plan in plans] == scores
    assert len(corrector.times) == calls


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("alone", {"at1": [1], "at3": [3]}),
        ("cumulative", {"to1": [1], "to3": [1, 3]}),
        ("repeated", {"1at3": [3], "2at3": [3, 3]}),
    ],
)
def test_each_study_corrects_the_times_that_it_is_about(tmp_path, name, steps):
    best_at_the_end = trials(tmp_path, lambda t, x: 2 * t - 1 + 0 * x)
    found = SEARCHES[name](Search(best_at_the_end, "h", [1, 3], most=2))
    assert {end: [entry.step for entry in plan] for end, plan in found} == steps


def test_the_grid_search_finds_the_nearest_point_of_the_papers_grid(tmp_path):
    shifts = trials(tmp_path, lambda t, x: 1 + 0 * x, target=float(STILL(KEY, 1000).mean()) + 1.34)
    assert dict(SEARCHES["grid"](Search(shifts, "h", [3]))) == {"grid": (Entry("h", 3, 1.35),)}
    assert len(read_trials(shifts.path)) == 41
