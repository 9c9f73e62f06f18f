import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmjax
from tests.helpers import Counted, gaussian_path, gaussian_velocity

ORDERS = {"euler": 1, "ab2": 2, "midpoint": 2, "heun": 2, "rk4": 4, "rk4_38": 4}
X0 = np.linspace(-2, 2, 6).reshape(3, 2)


def quadratic(t, x):
    # x(t) = x0 / (1 + x0·(sin t + t²/2)). It is not linear, so every order condition counts.
    return -(jnp.cos(t) + t) * x**2


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("solver", "order"), ORDERS.items())
def test_error_falls_at_the_solvers_order_in_both_directions(solver, order):
    start = np.array([[0.4]])
    end = start / (1 + start * (np.sin(1) + 0.5))
    forwards = [mmjax.sample(quadratic, start, steps=n, solver=solver) - end for n in (16, 32)]
    backwards = [
        mmjax.backward_marginals(quadratic, end, steps=n, solver=solver)[0] - start
        for n in (16, 32)
    ]
    for coarse, fine in (forwards, backwards):
        assert np.log2(abs(coarse / fine)).item() == pytest.approx(order, abs=0.25)


@pytest.mark.parametrize(
    ("solver", "times"),
    [
        ("euler", [0]),
        ("midpoint", [0, 1 / 2]),
        ("heun", [0, 1]),
        ("rk4", [0, 1 / 2, 1 / 2, 1]),
        ("rk4_38", [0, 1 / 3, 2 / 3, 1]),
    ],
)
def test_a_step_evaluates_the_flow_at_its_textbook_times(solver, times):
    flow = Counted(gaussian_velocity)
    mmjax.sample(flow, X0, steps=1, solver=solver).block_until_ready()
    assert flow.times == pytest.approx(times)


@pytest.mark.parametrize("solver", ["rk4", "dopri5"])
def test_marginals_follow_the_closed_form_on_an_uneven_grid(solver):
    times = [0, 0.05, 0.2, 0.3, 0.45, 0.55, 0.65, 0.75, 0.85, 0.95, 1]
    expected = np.stack([gaussian_path(t, X0) for t in times])
    forward = mmjax.forward_marginals(gaussian_velocity, X0, times=times, solver=solver)
    backward = mmjax.backward_marginals(gaussian_velocity, expected[-1], times=times, solver=solver)
    np.testing.assert_allclose(forward, expected, atol=3e-4)
    np.testing.assert_allclose(backward, expected, atol=3e-4)
    np.testing.assert_array_equal(backward[-1], expected[-1].astype(np.float32))


@pytest.mark.parametrize("solver", ["rk4", "rk4_38", "dopri5"])
def test_data_pulled_back_and_pushed_forward_returns(solver):
    def swirl(t, x):
        return jnp.sin(2 * x[:, ::-1] + t) - x / 2

    noise = mmjax.backward_marginals(swirl, X0, steps=20, solver=solver)[0]
    assert np.abs(noise - X0).max() > 0.5
    np.testing.assert_allclose(mmjax.sample(swirl, noise, steps=20, solver=solver), X0, atol=1e-3)


def test_a_grid_longer_than_one_scan_takes_every_step():
    x = mmjax.sample(lambda t, x: x, np.ones((1, 1)), steps=70, solver="euler")
    assert x.item() == pytest.approx((1 + 1 / 70) ** 70, rel=1e-5)


def test_marginals_take_conditions_and_gradients():
    def start(rate):
        return mmjax.backward_marginals(lambda t, x, c: c * x, X0, steps=8, cond=rate)[0].sum(1)[0]

    rate = jnp.full((3, 1), 0.5)
    expected = X0[0].sum() * np.exp(-0.5)
    assert start(rate) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(jax.grad(start)(rate)[:, 0], [-expected, 0, 0], rtol=1e-4)


def test_an_adaptive_solve_that_blows_up_gives_nan():
    assert np.isnan(mmjax.sample(lambda t, x: 100 * x**3, X0, steps=1, solver="dopri5")).all()
