"""What a `Flow` declares, and what a solver's state is for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mmjax
from mmjax import Correction, Flow, Sampler, UserError
from mmjax.sampling.spec import CorrectionSpec, SamplerSpec
from tests.helpers import MEAN, STD, gaussian_velocity

KEY = jax.random.key(0)
X0 = np.random.default_rng(0).standard_normal((1_000, 2), np.float32)
GRID = np.linspace(0, 1, 5)


def opaque(t, x):
    return jax.pure_callback(lambda t, x: gaussian_velocity(np.asarray(t), np.asarray(x)), x, t, x)


def test_declared_flops_are_the_unit_of_cost_and_are_charged_to_a_denoiser():
    flow = mmjax.reverse_time(mmjax.reverse_time(Flow(opaque, nfe=2, flops=1_000)))
    denoiser = mmjax.CORRECTORS["denoiser"]().build({}, flow)
    matmul = Correction(1, lambda t, x: x @ jnp.ones((2, 2)), 1.0)
    assert Sampler(flow, (2,), GRID, "euler", (matmul,)).cost == 8 + 8 / 1_000
    cost = Sampler(flow, (2,), GRID, "euler", (Correction(4, denoiser, 1.0),)).cost
    assert cost == pytest.approx(10, abs=0.02)


@pytest.mark.slow
def test_a_flow_behind_a_callback_is_improved_once_it_declares_its_cost():
    options = {"key": KEY, "budget": 4, "count": 500, "batch_size": 500, "solvers": ["midpoint"]}
    assert "mmjax.Flow" in mmjax.improve(opaque, X0, **options).findings.reason
    sampler = mmjax.improve(Flow(opaque, flops=1e6), X0, **options)
    assert sampler(KEY, 500).mean() == pytest.approx(0, abs=0.2)


def test_a_flow_with_latents_takes_and_gives_examples(tmp_path):
    def decode(z):
        return jnp.exp(jnp.repeat(z, 3, axis=1))

    flow = Flow(gaussian_velocity, flops=1e6, encode=lambda x: jnp.log(x[:, ::3]), decode=decode)
    x1 = mmjax.sample(flow, X0, steps=8)
    np.testing.assert_allclose(x1, decode(MEAN + STD * X0), rtol=1e-3)
    np.testing.assert_allclose(mmjax.invert(flow, x1, steps=8), X0, atol=1e-3)
    np.testing.assert_allclose(mmjax.backward_marginals(flow, x1, steps=8)[0], X0, atol=1e-3)

    seen, options = set(), {"budget": 4, "count": 500, "batch_size": 500, "solvers": ["midpoint"]}
    features = lambda x: seen.add(x.shape[1:]) or np.log(x)  # noqa: E731
    mmjax.improve(flow, decode(X0), key=KEY, features=features, **options).save(tmp_path / "a")
    sampler = mmjax.load(tmp_path / "a", flow)
    assert (sampler.shape, seen) == ((2,), {(6,)})
    assert np.log(sampler(KEY, 500)).mean() == pytest.approx(0, abs=0.2)
    assert sampler.invert(x1).shape == X0.shape


def test_a_multistep_solver_keeps_its_history_through_corrections_unless_it_restarts():
    def solve(solver, corrections=(), **options):
        return Sampler(gaussian_velocity, (2,), GRID, solver, corrections, **options).from_noise(X0)

    idle = tuple(Correction(n, lambda t, x: 0 * x, 1.0) for n in range(4))
    for parallel in (False, True):
        np.testing.assert_allclose(solve("ab2", idle, parallel=parallel), solve("ab2"), atol=1e-6)
        restarted = solve("ab2", idle, parallel=parallel, restart=True)
        np.testing.assert_allclose(restarted, solve("euler"), atol=1e-6)


@pytest.mark.parametrize(
    ("solver", "step", "restarts"), [("ab2", 2, True), ("ab2", 4, False), ("heun", 2, False)]
)
def test_a_record_without_keeps_history_restarts_a_multistep_solver(solver, step, restarts):
    spec = SamplerSpec.of(solver, 4).adding(CorrectionSpec("h", step, 1.0))
    record = spec.record()
    assert SamplerSpec.from_record(record) == spec
    assert record.pop("keeps_history", False) == SamplerSpec.from_record(record).restart == restarts


class Weighted(NamedTuple):
    weights: jax.Array
    nfe_per_step: int = 1

    def init(self, x):
        return None

    def step(self, velocity, n, grid, x, state):
        return x + self.weights[n] * velocity(grid[n], x), None


def test_a_solvers_coefficients_have_gradients():
    def end(weights):
        return mmjax.sample(lambda t, x: t + 0 * x, X0[:1], steps=4, solver=Weighted(weights))[0, 0]

    np.testing.assert_allclose(jax.grad(end)(jnp.ones(4)), GRID[:-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Flow(3), "function velocity"),
        (lambda: Flow(opaque, flops=0), "above 0"),
        (lambda: Flow(opaque, nfe=0.5), "whole number"),
        (lambda: Flow(opaque, decode=jnp.exp), "both encode= and decode="),
        (lambda: mmjax.sample(opaque, X0, steps=1, solver=Weighted), "nfe_per_step, init and step"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(UserError, match=message):
        make()
