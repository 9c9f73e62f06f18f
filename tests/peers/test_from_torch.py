import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.tree_util import Partial

import mmjax
from mmjax import UserError
from mmjax.correctors.denoiser import denoiser_displacement
from mmjax.sampling.cost import count_flops

X = np.random.default_rng(0).standard_normal((6, 2)).astype(np.float32)
LABELS = np.array([0, 1, 2, 0, 1, 2])


class MLP(torch.nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.first, self.last = torch.nn.Linear(3, width), torch.nn.Linear(width, 2)
        self.classes, self.dropout = torch.nn.Embedding(3, width), torch.nn.Dropout(0.5)

    def forward(self, t, x, cond=None):
        hidden = self.first(torch.cat([x, t.expand(len(x))[:, None]], 1))
        if cond is not None:
            hidden = hidden + cond["scale"] * self.classes(cond["label"])
        return self.last(self.dropout(hidden.tanh()))


def in_jax(module):
    weights = {name: jnp.asarray(value.numpy()) for name, value in module.state_dict().items()}

    def velocity(t, x, cond=None):
        x = jnp.column_stack([x, jnp.full(len(x), t)])
        hidden = x @ weights["first.weight"].T + weights["first.bias"]
        if cond is not None:
            hidden += cond["scale"] * weights["classes.weight"][cond["label"]]
        return jnp.tanh(hidden) @ weights["last.weight"].T + weights["last.bias"]

    return velocity


@pytest.mark.parametrize(
    ("solve", "options"),
    [
        (mmjax.sample, {"solver": "dopri5"}),
        (mmjax.sample, {"cond": {"label": LABELS, "scale": X[:, :1]}}),
        (mmjax.forward_marginals, {"solver": "unipc"}),
        (mmjax.backward_marginals, {"solver": "heun"}),
        (mmjax.invert, {"solver": "ab2"}),
    ],
)
def test_a_module_gives_what_the_same_flow_in_jax_gives(solve, options):
    module = MLP()
    ours, expected = (
        solve(flow, X, steps=4, **options) for flow in (mmjax.from_torch(module), in_jax(module))
    )
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_flow_works_alone_under_jit_and_under_vmap():
    module = MLP()
    flow, expected = mmjax.from_torch(module), in_jax(module)(0.3, X)
    mapped = jax.vmap(flow, (None, 0))(0.3, X.reshape(2, 3, 2)).reshape(6, 2)
    for found in (flow(0.3, X), jax.jit(lambda x: flow(0.3, x))(X), mapped):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_module_inside_a_function_runs_in_eval_mode_and_keeps_its_own():
    module, seen = MLP().double(), []
    module.first.eval()

    def function(t, x):
        seen.append(torch.is_inference_mode_enabled())
        return module(t, x.mul_(2))

    x = jnp.asarray(X)
    found = mmjax.from_torch(function)(0.3, x)
    np.testing.assert_allclose(found, in_jax(module)(0.3, 2 * X), atol=1e-6)
    np.testing.assert_array_equal(x, X)
    assert (set(seen), module.dropout.training, module.first.training) == ({True}, True, False)


def test_half_precision_rounds_the_time_only_for_a_model_that_needs_it():
    module = MLP()
    expected = in_jax(module)(0.3, X)
    found = mmjax.from_torch(module.bfloat16())(0.3, X)
    assert found.dtype == jnp.float32
    np.testing.assert_allclose(found, expected, atol=0.03)
    time = mmjax.from_torch(lambda t, x: t + 0 * x.float(), dtype=torch.bfloat16)(0.301, X)
    np.testing.assert_array_equal(time, np.float32(0.301))


def test_flops_are_those_of_the_same_flow_in_jax_also_inside_a_corrector():
    module = MLP(256)
    flow = mmjax.from_torch(module)
    assert count_flops(flow, (2,)) == pytest.approx(count_flops(in_jax(module), (2,)), rel=0.1)
    for each in (flow, mmjax.from_torch(module, flops=1e6)):
        correction = mmjax.Correction(2, Partial(denoiser_displacement, each, 0.1), 1.0)
        sampler = mmjax.Sampler(each, (2,), np.linspace(0, 1, 3), "euler", (correction,))
        assert sampler.cost == pytest.approx(3, abs=0.01)
    assert count_flops(each, (2,)) == 10**6


def test_attention_and_recurrent_layers_are_counted():
    tokens, width = 256, 16
    layer = torch.nn.TransformerEncoderLayer(width, 2, width, batch_first=True)
    products = 4 * tokens**2 * width + 12 * tokens * width**2
    flops = count_flops(mmjax.from_torch(lambda t, x: layer(x)), (tokens, width))
    assert flops == pytest.approx(products, rel=0.03)
    lstm = torch.nn.LSTM(width, width, batch_first=True)
    flops = count_flops(mmjax.from_torch(lambda t, x: lstm(x)[0]), (tokens, width))
    assert flops == pytest.approx(16 * tokens * width**2, rel=0.1)


def test_a_cost_that_cant_be_counted_must_be_declared():
    def outside(t, x):
        return torch.from_numpy(np.sin(x.numpy()))

    with pytest.raises(UserError, match="flops="):
        mmjax.from_torch(outside)(0.5, X)
    np.testing.assert_allclose(mmjax.from_torch(outside, flops=2)(0.5, X), np.sin(X))


def test_what_needs_a_gradient_says_so():
    flow = mmjax.from_torch(MLP())
    with pytest.raises(UserError, match="gradient through the model"):
        mmjax.log_likelihood(flow, X, steps=2)
    with pytest.raises(UserError, match="gradient through the model"):
        jax.grad(lambda x: mmjax.sample(flow, x, steps=2).sum())(X)
    # A gradient that doesn't pass through the model is fine.
    slope = jax.grad(lambda weight: (weight * flow(0.5, X)).sum())(1.0)
    assert slope == pytest.approx(float(flow(0.5, X).sum()))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.nn.Linear(2, 2), r"called with \(t, x\).*TypeError"),
        (lambda t, x: x[:, :1], r"x's shape.*\(2, 1\)"),
        (lambda t, x: (x, x), "returned tuple"),
        ("unet", "takes a module"),
    ],
)
def test_a_model_that_is_no_velocity_is_refused(function, message):
    with pytest.raises(UserError, match=message):
        mmjax.sample(mmjax.from_torch(function), X, steps=2)


def test_conditions_are_arrays_tensors_or_one_number():
    flow = mmjax.from_torch(lambda t, x, cond: x * cond[:, None])
    with pytest.raises(UserError, match=r"numpy\(\), also for cond="):
        flow(0.5, X, torch.ones(6))
    for solve in (mmjax.sample, mmjax.invert, mmjax.backward_marginals):
        expected = solve(flow, X, steps=2, cond=np.ones(6, np.float32))
        for cond in (torch.ones(6), 1.0):
            np.testing.assert_allclose(solve(flow, X, steps=2, cond=cond), expected, rtol=1e-6)
    with pytest.raises(UserError, match="a row for each"):
        mmjax.forward_marginals(flow, X, steps=2, cond=np.ones(3))


def test_a_failure_during_a_solve_shows_its_cause_and_leaves_the_flow_usable():
    module = MLP()
    flow, cond = mmjax.from_torch(module), {"label": LABELS, "scale": X[:, :1]}
    with pytest.raises(Exception, match="index out of range"):
        mmjax.sample(flow, X, steps=2, cond=cond | {"label": LABELS + 1}).block_until_ready()
    assert module.training
    assert np.isfinite(mmjax.sample(flow, X, steps=2, cond=cond)).all()


def test_improve_gains_as_much_as_for_the_same_flow_in_jax():
    module = MLP(2048)
    data = np.random.default_rng(1).exponential(size=(1000, 2)).astype(np.float32)
    options = {"key": jax.random.key(0), "budget": 4, "count": 1000, "solvers": ["ab2"]}
    ours, expected = (
        mmjax.improve(flow, data, batch_size=500, **options).findings
        for flow in (mmjax.from_torch(module), in_jax(module))
    )
    assert ours.corrected.fd < ours.plain.fd / 4
    gains = [each.plain.fd - each.corrected.fd for each in (ours, expected)]
    assert gains[0] == pytest.approx(gains[1], rel=0.02)


def test_a_batch_that_is_split_over_devices_is_computed_once():
    script = """
import os, jax, numpy as np, mmjax
from mmjax.training.batching import map_batches
rows = []
flow = mmjax.from_torch(lambda t, x: rows.append(len(x)) or -x)
assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
x = np.arange(12.0).reshape(6, 2)
(found,) = map_batches(lambda x: mmjax.sample(flow, x, steps=2, solver="euler"), x, batch_size=6)
np.testing.assert_allclose(found, x / 4)
assert rows[1:] == [3] * 4, rows
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    del environment["XLA_PYTHON_CLIENT_PREALLOCATE"]
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, timeout=300)
