"""Correctors from arrays alone. The data has two narrow modes, and the flow's are too wide."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmjax
from mmjax import UserError

KEY, FRESH = jax.random.split(jax.random.key(0))
MEANS, WIDTH, TOO_WIDE = np.float32([[-2, 0], [2, 0]]), 0.25, 0.5
RANDOM = np.random.default_rng(0)
LABELS = RANDOM.integers(2, size=3_000)
DATA = np.float32(MEANS[LABELS] + WIDTH * RANDOM.normal(size=(3_000, 2)))
QUICK = {"key": KEY, "steps": 2, "solver": "midpoint", "count": 3_000, "solve_batch_size": 1_500}
NETWORK = {"train_steps": 300, "learning_rate": 1e-2, "net": {"width": 32, "depth": 1}}


def mixture_score(x, t, width):
    """The score at time t of the path from noise to the two modes of that width."""
    variance, offsets = (1 - t) ** 2 + (t * width) ** 2, t * MEANS - x[:, None]
    weights = jax.nn.softmax(-jnp.sum(offsets**2, axis=-1) / (2 * variance))
    return jnp.einsum("nk,nkd->nd", weights, offsets) / variance


def velocity(t, x, cond=None, width=TOO_WIDE):
    variance, offsets = (1 - t) ** 2 + (t * width) ** 2, x[:, None] - t * MEANS
    weights = jax.nn.softmax(-jnp.sum(offsets**2, axis=-1) / (2 * variance))
    return jnp.einsum("nk,nkd->nd", weights, MEANS + (t * width**2 - (1 - t)) / variance * offsets)


FLOW = mmjax.Flow(velocity, flops=1e5)
PLAIN = np.asarray(mmjax.sample(FLOW, jax.random.normal(FRESH, (1_500, 2)), steps=8))


def cosine(a, b):
    return float(np.mean(np.sum(a * b, 1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)))


def width_of(x):
    return float(np.std(np.abs(x[:, 0])) + np.std(x[:, 1])) / 2


@pytest.fixture(scope="module")
def score():
    return mmjax.fit_corrector("score", FLOW, DATA, **QUICK, **NETWORK)


def test_the_score_corrector_points_along_the_true_score_at_each_time(score):
    assert score.steps == (0, 1, 2)
    assert cosine(score(1.0, PLAIN), mixture_score(PLAIN, 1.0, WIDTH)) > 0.9
    # The data comes from noise that is too narrow, so that is where its score points.
    noise = 0.5 * jax.random.normal(KEY, (1_500, 2))
    assert np.mean(score(0.0, noise)[:, 1] * noise[:, 1]) < 0


@pytest.mark.slow
def test_its_noise_level_follows_the_scale_of_the_data():
    options = QUICK | NETWORK | {"at_steps": [-1]}
    small, large = (
        mmjax.fit_corrector("score", FLOW, scale * DATA + shift, **options)(
            1.0, scale * PLAIN + shift
        )
        for scale, shift in [(1e-2, 0), (1e3, 5e3)]
    )
    assert cosine(small, mixture_score(PLAIN, 1.0, WIDTH)) > 0.9
    np.testing.assert_allclose(1e5 * np.std(small), np.std(large), rtol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["classifier", "flow_corrector", "sliced"])
def test_each_other_method_narrows_the_modes(method):
    settings = {"at_steps": [-1]} | (NETWORK if method != "sliced" else {})
    moves = mmjax.fit_corrector(method, FLOW, DATA, **QUICK, **settings)(1.0, PLAIN)
    alpha = 0.02 if method == "classifier" else 1
    assert cosine(moves, mixture_score(PLAIN, 1.0, WIDTH)) > 0.5
    assert width_of(PLAIN + alpha * moves) < 0.95 * width_of(PLAIN)


@pytest.mark.slow
def test_the_sliced_corrector_moves_new_samples_onto_each_times_backward_marginal():
    corrector = mmjax.fit_corrector("sliced", FLOW, DATA, **QUICK, at_steps=[1, 2])
    forward, backward = (
        solve(FLOW, x, steps=2, solver="midpoint")
        for solve, x in [
            (mmjax.forward_marginals, jax.random.normal(FRESH, (1_500, 2))),
            (mmjax.backward_marginals, DATA[:1_500]),
        ]
    )
    for n in (1, 2):
        moved = forward[n] + jax.jit(corrector)(n / 2, forward[n])
        np.testing.assert_allclose(moved.std(axis=0), backward[n].std(axis=0), rtol=0.08)
        assert forward[n][:, 1].std() > 1.5 * backward[n][:, 1].std()


@pytest.mark.slow
def test_guidance_steers_to_a_label_that_the_flow_does_not_take():
    def unconditional(t, x):
        return velocity(t, x)

    options = QUICK | NETWORK | {"at_steps": [0], "cond": 5 + 2 * LABELS}
    guide = mmjax.fit_corrector("guidance", unconditional, DATA, **options)
    noise = jax.random.normal(FRESH, (200, 2))
    left, right = (guide(0.0, noise, np.full(200, label))[:, 0].mean() for label in (5, 7))
    assert left < -0.3 < 0.3 < right


def test_a_score_follows_continuous_conditions():
    centres = np.float32(RANDOM.uniform(-2, 2, (3_000, 1)))
    data = np.float32(centres + 0.1 * RANDOM.normal(size=(3_000, 2)))
    options = QUICK | NETWORK | {"at_steps": [-1], "cond": {"centre": centres}, "sigma": 0.3}
    corrector = mmjax.fit_corrector("score", FLOW, data, **options)
    x, cond = np.zeros((2, 2), np.float32), {"centre": np.float32([[-0.4], [0.4]])}
    # Tweedie's denoiser moves 0.3² / (0.3² + 0.1²) of the way.
    np.testing.assert_allclose(corrector(1.0, x, cond), 0.9 * cond["centre"] + x, atol=0.12)


IMPROVE = partial(
    mmjax.improve,
    FLOW,
    DATA,
    key=KEY,
    budget=8,
    count=1_500,
    batch_size=1_500,
    solvers=["midpoint"],
)


@pytest.mark.slow
def test_improve_with_the_score_corrector_beats_the_plain_sampler_and_is_saved(tmp_path):
    sampler = IMPROVE(correctors=[mmjax.CORRECTORS["score"](train_steps=800, learning_rate=1e-2)])
    assert {each.corrector for each in sampler.spec.corrections} == {"score"}
    assert sampler.cost <= 8
    assert abs(width_of(sampler(FRESH, 1_500)) - WIDTH) < (width_of(PLAIN) - WIDTH) / 3
    sampler.save(tmp_path / "sampler")
    loaded = mmjax.load(tmp_path / "sampler", FLOW)
    np.testing.assert_array_equal(loaded(FRESH, 1_500), sampler(FRESH, 1_500))


@pytest.mark.slow
def test_improve_tunes_a_fitted_corrector_on_its_own_solver(score):
    sampler = IMPROVE(correctors=[score])
    assert (sampler.solver, sampler.steps, sampler.findings.helped) == ("midpoint", 2, True)
    with pytest.raises(UserError, match="within the budget, but are for midpointx2"):
        IMPROVE(correctors=[score], budget=3)


@pytest.mark.slow
def test_a_users_objective_is_minimised_but_buys_no_harm(score):
    wanted = IMPROVE(correctors=[score], objective=lambda x: abs(width_of(x) - 0.35))
    assert width_of(wanted(FRESH, 1_500)) == pytest.approx(0.35, abs=0.03)
    assert wanted.findings.corrected.objective < wanted.findings.plain.objective / 3
    harmful = IMPROVE(correctors=[score], objective=lambda x: -width_of(x))
    assert not harmful.corrections
    assert "fails the check" in harmful.findings.reason


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "scores"}, "Choose from: score, classifier"),
        ({"sigmas": 1}, "setting of score 'sigmas'.*sigma"),
        ({"sigma": -1}, "sigma must be above 0"),
        ({"train_steps": 0}, "train_steps must be above 0"),
        ({"at_steps": [3]}, "from 0 to 2, the sampler's steps"),
        ({"method": "flow_corrector", "at_steps": [0, 1]}, "one time"),
        ({"method": "guidance"}, "needs cond="),
        ({"data": DATA[:5]}, "16 or more"),
        ({"steps": None, "times": [0, 0.5]}, "from 0 to 1"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        mmjax.fit_corrector(**{"method": "score", "velocity": FLOW, "data": DATA} | QUICK | changes)
