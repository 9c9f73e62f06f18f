import math

import jax.numpy as jnp
import numpy as np
import pytest

from mmjax import Flow
from mmjax.evaluation.examples import Examples
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import CorrectionSpec, SamplerSpec
from mmjax.search.problem import Counts, Problem
from mmjax.search.trials import SharedNoise, Trials, read_trials
from mmjax.search.tuning import STRATEGIES, Tuner
from mmjax.storage.store import Store
from tests.helpers import Counted

WAVE, STILL = Flow(lambda t, x: jnp.sin(x + t)), Flow(lambda t, x: 0 * x)
BASE, DATA = SamplerSpec.of("euler", 3), Examples(np.zeros((1, 1)))


def problem(flow=STILL):
    return Problem(flow, DATA, DATA, SourceDistribution(), Counts(0, 0, 0), 300, seed=0)


KEY = problem().key("trials")
NOISE_MEAN = float(BASE.build(STILL, (1,), SourceDistribution())(KEY, 1000).mean())


def trials(folder, corrector, flow=STILL, target=0.5):
    noise = SharedNoise(problem(flow), {"h": corrector}, "trials", 1000)
    return Trials(noise, lambda samples: float((samples.x.mean() - target) ** 2), Store(folder))


def tune(trials, steps, betas=(), most=1, lowest_alpha=0, strategy="greedy"):
    tuner = Tuner(trials, {"h": (lowest_alpha, math.inf)}, betas, most)
    found = STRATEGIES[strategy](tuner, BASE, {"h": steps})
    return {ending: spec.corrections for ending, spec in found}


@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_it_finds_the_useful_time_and_alpha_at_any_scale(tmp_path, size):
    def right_only_at_step_two(t, x):
        return size * jnp.where(abs(t - 2 / 3) < 0.01, 1.0, -1.0) * jnp.ones_like(x)

    (entry,) = tune(trials(tmp_path, right_only_at_step_two), range(4))["1"]
    assert entry.step == 2
    assert entry.alpha * size == pytest.approx(0.5 - NOISE_MEAN, rel=0.2)


@pytest.mark.parametrize("shift", [-1.0, 0.0])
def test_no_correction_wins_over_a_harmful_or_idle_one(tmp_path, shift):
    useless = trials(tmp_path, lambda t, x: shift + 0 * x)
    assert tune(useless, range(4), (0.1,), most=3) == {}


def test_a_harmful_corrector_is_turned_round_if_negative_alphas_are_allowed(tmp_path):
    harmful = trials(tmp_path, lambda t, x: 0 * x - 1)
    (entry,) = tune(harmful, [3], lowest_alpha=-math.inf)["1"]
    assert entry.alpha == pytest.approx(NOISE_MEAN - 0.5, rel=0.2)


def test_a_correction_that_helps_only_when_small_is_found(tmp_path):
    target = NOISE_MEAN + 0.004
    (entry,) = tune(trials(tmp_path, lambda t, x: 1 + 0 * x, target=target), [3])["1"]
    assert entry.alpha == pytest.approx(0.004, rel=0.2)


def test_noise_is_chosen_where_it_helps(tmp_path):
    convex = trials(tmp_path, lambda t, x: x**2, target=100)
    (entry,) = tune(convex, [1], (0.5, 2.0))["1"]
    assert entry.beta == 2.0


@pytest.mark.parametrize("solver", ["euler", "ab2"])
@pytest.mark.parametrize("steps", [(2, 0, 2), (3, 1, 3)])
def test_a_trial_from_a_shared_prefix_scores_what_the_sampler_makes(tmp_path, solver, steps):
    def corrector(t, x):
        return jnp.cos(x)

    entries = zip("hhh", steps, (0.3, 0.5, 0.1), (0.2, 0.4, 0.3), strict=True)
    spec = SamplerSpec.of(solver, 3).with_corrections(*map(CorrectionSpec._make, entries))
    samples = spec.build(WAVE, (1,), SourceDistribution(), {"h": corrector})(KEY, 1000)
    for changed in range(4):
        score = trials(tmp_path / str(changed), corrector, WAVE).score(spec, changed)
        assert score == pytest.approx((float(samples.mean()) - 0.5) ** 2, rel=1e-4)


def test_scores_are_kept_for_a_resumed_search_and_divergence_is_just_a_bad_one(tmp_path):
    corrector = Counted(lambda t, x: 1e10 * x)
    plans = [BASE.adding(CorrectionSpec("h", 3, alpha)) for alpha in (1e-10, 1e30)]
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
    found = tune(best_at_the_end, [1, 3], most=2, strategy=name).items()
    assert {end: [entry.step for entry in plan] for end, plan in found} == steps


def test_the_grid_search_finds_the_nearest_point_of_the_papers_grid(tmp_path):
    shifts = trials(tmp_path, lambda t, x: 1 + 0 * x, target=NOISE_MEAN + 1.34)
    assert tune(shifts, [3], strategy="grid") == {"grid": (CorrectionSpec("h", 3, 1.35),)}
    assert len(read_trials(tmp_path)) == 41
