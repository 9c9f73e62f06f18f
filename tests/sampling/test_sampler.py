import dataclasses

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import mmjax
from mmjax import Correction, Sampler, Schedule, UserError
from tests.helpers import MEAN, STD, Counted, gaussian_velocity

KEY = jax.random.key(0)
X0 = np.linspace(-1, 2, 6, dtype=np.float32).reshape(3, 2)


def growth(t, x):
    return x


def still(t, x):
    return jnp.zeros_like(x)


def ones(t, x):
    return jnp.ones_like(x)


def wave(t, x):
    return jnp.cos(x + 3 * t)


def test_a_correction_comes_before_its_step_and_the_last_after_all():
    schedule = Schedule(alpha=[100, 10, 1])
    x = mmjax.sample(growth, X0, steps=2, solver="euler", corrector=ones, schedule=schedule)
    np.testing.assert_allclose(x, ((X0 + 100) * 1.5 + 10) * 1.5 + 1, rtol=1e-6)


@given(
    gaps=st.lists(st.floats(0.05, 0.3), min_size=1, max_size=5),
    entries=st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.floats(-1, 1)), max_size=6),
)
def test_any_list_of_corrections_matches_a_plain_loop(gaps, entries):
    times = np.cumsum([0, *gaps])
    corrections = [Correction(n % len(times), wave if w else ones, a) for n, w, a in entries]
    x = X0
    for n, t in enumerate(times):
        for correction in corrections:
            if correction.step == n:
                x = x + correction.alpha * correction.corrector(t, x)
        if n < len(gaps):
            x = x + gaps[n] * wave(t + gaps[n] / 2, x + gaps[n] / 2 * wave(t, x))
    result = mmjax.sample(wave, X0, times=times, solver="midpoint", corrections=corrections)
    np.testing.assert_allclose(result, x, atol=2e-5)


def test_an_adaptive_solver_restarts_from_the_corrected_state():
    x = mmjax.sample(growth, X0, steps=4, solver="dopri5", corrections=[Correction(2, ones, 3.0)])
    np.testing.assert_allclose(x, X0 * np.e + 3 * np.e**0.5, rtol=1e-4)


def test_noise_enters_only_the_correctors_input_and_never_at_the_end():
    def noisy(corrector, alpha):
        schedule = Schedule(alpha, beta=[0.3, 0.4, 5.0])
        x0 = np.zeros((20_000, 2))
        return mmjax.sample(still, x0, steps=2, corrector=corrector, schedule=schedule, key=KEY)

    np.testing.assert_array_equal(noisy(ones, [1, 1, 1]), 3)
    np.testing.assert_array_equal(noisy(growth, [0, 0, 1]), 0)
    assert noisy(growth, [2, 0, 0]).std() == pytest.approx(0.6, rel=0.02)
    # 0.3·ε doubled, and an independent 0.4·ε.
    assert noisy(growth, [1, 1, 0]).std() == pytest.approx(np.hypot(0.6, 0.4), rel=0.02)


def test_corrections_at_one_step_and_the_source_draw_independent_noise():
    twice = (Correction(0, growth, 1.0, 1.0),) * 2
    x = Sampler(still, (2,), np.array([0.0, 1.0]), "euler", twice)(KEY, 20_000)
    assert x.var() == pytest.approx(4**2 + 2**2 + 1, rel=0.03)


def test_a_sample_does_not_depend_on_its_batch():
    sampler = Sampler(wave, (2,), np.linspace(0, 1, 3), "heun", (Correction(1, wave, 1.0, 0.5),))
    np.testing.assert_allclose(sampler(KEY, 3), sampler(jax.random.PRNGKey(0), 7)[:3], atol=1e-6)


@pytest.mark.parametrize(("solver", "calls"), [("euler", 25), ("heun", 50), ("rk4", 100)])
def test_reported_calls_equal_a_counter(solver, calls):
    flow, corrector = Counted(wave), Counted(wave)
    alpha = np.isin(np.arange(26), [0, 10, 25]) * 0.1
    corrections = tuple(Schedule(alpha).corrections(corrector, 25))
    sampler = Sampler(flow, (2,), np.linspace(0, 1, 26), solver, corrections)
    sampler(KEY, 3).block_until_ready()
    assert sampler.flow_nfe == len(flow.times) == calls
    assert corrector.times == pytest.approx([0, 0.4, 1])
    assert sampler.cost == calls + 3


def test_an_adaptive_solvers_reported_calls_equal_a_counter():
    flow = Counted(gaussian_velocity)
    sampler = Sampler(flow, (2,), np.array([0.0, 1.0]), "dopri5")
    sampler(KEY, 64).block_until_ready()
    calls = len(flow.times)
    assert sampler.flow_nfe == calls > 12


def test_other_schedules_grids_and_weights_do_not_recompile():
    flow, corrector = Counted(wave), Counted(wave)

    def weighted(field, weight, t, x):
        return weight * field(t, x)

    def run(weight, alpha, beta):
        velocity = Partial(weighted, flow, jnp.float32(weight))
        options = {"corrector": corrector, "schedule": Schedule(alpha, beta), "key": KEY}
        mmjax.sample(velocity, X0, steps=len(alpha) - 1, **options)

    run(1, [0.1, 0, 0.2, 0, 0.3], [0] * 5)
    traces = flow.traces
    run(2, [0.5, 0, 0.1, 0, 2.0], [0.1] * 5)
    run(3, [0, 1, 0, 0, 0, 0, 1], [0.2] * 7)
    assert (flow.traces, corrector.traces) == (traces, 1)


def test_under_jit_zero_alphas_stay_free_and_the_others_are_traced():
    corrector = Counted(ones)

    @jax.jit
    def run(schedule):
        return mmjax.sample(still, X0, steps=2, corrector=corrector, schedule=schedule, key=KEY)

    np.testing.assert_allclose(run(Schedule([0, 2.0, 0])), X0 + 2, atol=1e-6)
    np.testing.assert_allclose(run(Schedule([0, 5.0, 0], [0, 0.1, 0])), X0 + 5, atol=1e-6)
    assert corrector.times == [0.5, 0.5]
    assert run._cache_size() == 1


@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
def test_gradients_and_vmap_match_the_closed_form(solver):
    def final(alpha, x0):
        options = {"corrector": ones, "schedule": Schedule([alpha, 0, 0, 0, 0, 0, 0, 0, alpha])}
        return mmjax.sample(gaussian_velocity, x0, steps=8, solver=solver, **options).mean()

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(final)))(jnp.arange(3.0), X0[:, None])
    expected = MEAN + STD * X0.mean(1) + (1 + STD) * np.arange(3)
    np.testing.assert_allclose(values, expected, rtol=1e-3)
    np.testing.assert_allclose(slopes, 1 + STD, rtol=1e-3)


def test_conditions_reach_the_flow_and_the_corrector():
    cond = {"speed": X0, "shift": np.arange(3.0)[:, None]}
    corrections = [Correction(1, lambda t, x, c: c["shift"] + 0 * x, 2.0)]
    x = mmjax.sample(lambda t, x, c: c["speed"], X0, steps=2, corrections=corrections, cond=cond)
    np.testing.assert_allclose(x, 2 * X0 + 2 * cond["shift"], atol=1e-6)


def test_the_state_stays_in_float32_beside_a_half_precision_network():
    def half(t, x):
        return jnp.full(x.shape, 2**-10, jnp.bfloat16)

    x = mmjax.sample(half, jnp.ones((1, 1), jnp.bfloat16), steps=4, solver="euler")
    assert (x.dtype, x.item()) == (jnp.float32, 1 + 2**-10)


class LinenRate(nn.Module):
    @nn.compact
    def __call__(self, t, x):
        return self.param("rate", nn.initializers.ones, ()) * x


class EquinoxRate(eqx.Module):
    rate: jax.Array

    def __call__(self, t, x):
        return self.rate * x


@dataclasses.dataclass
class UnhashableRate:
    rate: np.ndarray

    def __call__(self, t, x):
        return self.rate * x


@pytest.mark.parametrize(
    "make",
    [
        lambda rate: LinenRate().bind({"params": {"rate": rate}}),
        lambda rate: Partial(LinenRate().apply, {"params": {"rate": rate}}),
        EquinoxRate,
        UnhashableRate,
    ],
)
def test_any_kind_of_model_is_a_velocity(make):
    for rate in (1.0, 2.0):
        x = mmjax.sample(make(jnp.asarray(rate)), X0, steps=1, solver="euler")
        np.testing.assert_allclose(x, (1 + rate) * X0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 3, "corrector": ones, "schedule": Schedule([1, 1, 1])}, "needs 4 entries"),
        ({"steps": 1, "corrector": ones, "schedule": Schedule([1, 0], [1, 0])}, "needs key="),
        ({"steps": 1, "corrector": ones}, "together"),
        ({"steps": 2, "corrections": [Correction(3, ones, 1.0)]}, "outside 0 to 2"),
        ({"steps": 1, "corrections": [Correction(1, lambda t, x: x[:, :1], 1.0)]}, "shape"),
        ({"steps": 2, "solver": "rk45"}, "Choose from: euler"),
        ({"steps": 2, "times": [0, 1]}, "exactly one"),
        ({"steps": 0}, "1 or more"),
        ({"times": [0, 0.7, 0.3, 1]}, "increasing"),
        ({"steps": 1, "key": jax.random.split(KEY, 2)}, "one for each of 3"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        mmjax.sample(growth, X0, **options)


def test_a_traced_beta_without_a_key_is_not_ignored():
    @jax.jit
    def run(schedule):
        return mmjax.sample(still, X0, steps=1, corrector=growth, schedule=schedule)

    np.testing.assert_allclose(run(Schedule([1, 0])), 2 * X0)
    with pytest.raises(Exception, match="needs key="):
        run(Schedule([1, 0], [0.1, 0])).block_until_ready()


def test_raw_pixels_are_refused():
    with pytest.raises(UserError, match=r"127\.5"):
        mmjax.backward_marginals(growth, np.zeros((2, 4), np.uint8), steps=1)


def test_a_parallel_step_and_its_corrections_all_read_the_same_point():
    options = {"steps": 2, "solver": "euler", "parallel": True}
    more = [Correction(1, growth, 0.25)]
    x = mmjax.sample(
        growth, X0, corrector=wave, schedule=Schedule([2, 3]), corrections=more, **options
    )
    half = 1.5 * X0 + 2 * wave(0, X0)
    np.testing.assert_allclose(x, 1.75 * half + 3 * wave(0.5, half), rtol=1e-5)
    with pytest.raises(UserError, match="needs 2 entries, not 3"):
        mmjax.sample(growth, X0, corrector=wave, schedule=Schedule([1, 1, 1]), **options)
    with pytest.raises(UserError, match="outside 0 to 1"):
        mmjax.sample(growth, X0, corrections=[Correction(2, wave, 1.0)], **options)


def test_parallel_noise_enters_only_the_corrector():
    schedule, zeros = Schedule([3], [0.5]), np.zeros((9_999, 1), np.float32)
    options = {"steps": 1, "corrector": growth, "schedule": schedule, "key": KEY}
    x = mmjax.sample(growth, zeros, **options, parallel=True)
    assert x.std() == pytest.approx(1.5, rel=0.03)
