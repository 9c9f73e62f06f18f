import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmjax
from tests.helpers import Counted, gaussian_path, gaussian_velocity

X0 = np.linspace(-2, 2, 6).reshape(3, 2)
SOLVERS = ["dpmpp_2m", "unipc", "ipndm"]


def error(solver, times):
    path = mmjax.forward_marginals(
        gaussian_velocity, gaussian_path(times[0], X0), times=times, solver=solver
    )
    return np.abs(path[-1] - gaussian_path(times[-1], X0)).max()


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize(("solver", "order"), [("dpmpp_2m", 2), ("unipc", 2), ("ipndm", 2)])
def test_error_falls_at_least_at_the_solvers_order(solver, order):
    coarse, fine = (error(solver, np.linspace(0.2, 0.9, steps + 1)) for steps in (64, 128))
    assert np.log2(coarse / fine) > order - 0.2


@pytest.mark.usefixtures("float64")
def test_unipcs_corrector_gains_an_order_where_the_last_step_is_left_out():
    def miss(steps):
        times = np.linspace(0.2, 0.9, steps + 1)
        start = gaussian_path(0.2, X0)
        path = mmjax.forward_marginals(gaussian_velocity, start, times=times, solver="unipc")
        return np.abs(path[steps // 2] - gaussian_path(0.55, X0)).max()

    assert np.log2(miss(64) / miss(128)) == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_grid_from_0_to_1_beats_euler_in_both_directions(solver):
    def misses(solver):
        x1 = gaussian_path(1, X0)
        forwards = mmjax.sample(gaussian_velocity, X0, steps=32, solver=solver) - x1
        backwards = mmjax.invert(gaussian_velocity, x1, steps=32, solver=solver) - X0
        return np.abs([forwards, backwards]).max(axis=(1, 2))

    assert np.all(misses(solver) < misses("euler") / 2)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("times", [[0, 1], [0, 0.5, 1], [0, 1e-3, 0.3, 0.30001, 0.9, 0.999, 1]])
def test_a_straight_path_is_exact_on_any_grid(solver, times):
    def straight(t, x):
        return jnp.ones_like(x)

    np.testing.assert_allclose(
        mmjax.sample(straight, X0, times=times, solver=solver), X0 + 1, atol=1e-8
    )
    np.testing.assert_allclose(
        mmjax.invert(straight, X0 + 1, times=times, solver=solver), X0, atol=1e-8
    )


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_step_is_one_call_and_the_times_have_a_gradient(solver):
    flow = Counted(gaussian_velocity)
    mmjax.sample(flow, X0, steps=4, solver=solver).block_until_ready()
    assert flow.times == pytest.approx([0, 0.25, 0.5, 0.75])

    def spread(t):
        times = [0, 0.2, t, 0.8, 1]
        return mmjax.sample(gaussian_velocity, X0, times=times, solver=solver).std()

    slope = float(spread(0.51) - spread(0.49)) / 0.02
    assert jax.grad(spread)(0.5) == pytest.approx(slope, rel=0.02, abs=1e-4)
