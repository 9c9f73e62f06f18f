"""The exported table, applied in NumPy. tests/peers runs it inside pipelines."""

import json
import sys
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import mmjax
from mmjax import Correction, UserError, moments
from mmjax.correctors.denoiser import denoiser_displacement
from mmjax.export.table import Run, Table
from mmjax.flows.adapters import DiffusionFlow
from mmjax.sampling.cost import declare_flops
from mmjax.sampling.source import SourceDistribution

NOISE, TARGET = np.random.default_rng(0).standard_normal((2, 20, 2, 4, 4)).astype(np.float32)


def velocity(t, x):
    return jnp.sin(2 * x[:, ::-1] + t) - x / 2


class Damped(NamedTuple):
    """A user's solver. Where `limit` is reached, it is not linear."""

    weights: jnp.ndarray
    limit: float = np.inf
    nfe_per_step: int = 1

    def init(self, x):
        return None

    def step(self, velocity, n, grid, x, state):
        return 0.9 * x + self.weights[n] * velocity(grid[n], x).clip(-self.limit), None


PLAIN = mmjax.Sampler(velocity, (2, 4, 4), np.array([0, 0.2, 0.5, 0.7, 1]), "ab2")
DENOISER = Partial(denoiser_displacement, declare_flops(velocity, 100), 0.3)
MOMENTS = Partial(moments.corrector, moments.fit(NOISE, 2 * TARGET + 1))
MIXED = (Correction(0, MOMENTS, 0.5), Correction(2, DENOISER, 0.4), Correction(2, MOMENTS, 0.3))


def exported(sampler, folder):
    sampler.export(folder)
    return Table.from_record(json.loads((folder / "scheduler_config.json").read_text())["_table"])


def test_a_model_with_its_noise_at_the_end_is_called_in_its_own_time(tmp_path):
    sampler = replace(PLAIN, velocity=mmjax.reverse_time(velocity))
    table = exported(sampler, tmp_path)
    run = Run(table, NOISE, np.asarray)
    for call in table.calls:
        run.step(np.asarray(velocity(call.timestep, run.value)))
    np.testing.assert_allclose(run.value, sampler.from_noise(NOISE), atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "calls"),
    [
        ({"solver": "rk4"}, 16),
        ({"solver": Damped(jnp.array([0.1, 0.4, 0.2, 0.3]))}, 4),
        ({"solver": "unipc", "corrections": (*MIXED, Correction(4, MOMENTS, 1.0, 0.5))}, 5),
        ({"corrections": MIXED, "parallel": True, "restart": True}, 5),
    ],
)
def test_the_table_gives_the_samplers_samples(changes, calls, tmp_path):
    sampler = replace(PLAIN, **changes)
    table = exported(sampler, tmp_path)
    run = Run(table, NOISE, np.asarray)
    for call in table.calls:
        run.step(np.asarray(velocity(call.timestep, run.value)))
    assert (run.finished, len(table.calls)) == (True, calls)
    np.testing.assert_allclose(run.value, sampler.from_noise(NOISE), atol=2e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"solver": "dopri5"}, "adaptive"),
        ({"solver": Damped(jnp.ones(4), limit=0.1)}, "weighted sum"),
        ({"solver": Damped(jnp.ones((4, 2, 1, 1)))}, "weighted sum"),
        ({"corrections": (Correction(1, velocity, 1.0),)}, "correctors="),
        ({"corrections": (Correction(1, DENOISER, 1.0, 0.1),)}, "beta"),
        ({"corrections": MIXED, "velocity": lambda t, x: x}, "own flow"),
        ({"source": SourceDistribution(NOISE)}, "starts from noise"),
        ({"velocity": DiffusionFlow(velocity, np.array([0.9, 0.1]), "sample")}, "from_diffusers"),
    ],
)
def test_what_a_table_cant_hold_is_refused_and_writes_nothing(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        replace(PLAIN, **changes).export(tmp_path / "fast")
    assert not (tmp_path / "fast").exists()


def test_export_replaces_only_its_own_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert exported(PLAIN, tmp_path).steps == [4]
    assert exported(replace(PLAIN, budget=5.5), tmp_path).steps == [4, 5]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    stock = '{"_class_name": "DDPMScheduler"}'
    (tmp_path / "scheduler_config.json").write_text(stock)
    for place in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(UserError, match="folder"):
            PLAIN.export(place)
    assert (tmp_path / "scheduler_config.json").read_text() == stock


def test_a_damaged_table_is_refused(tmp_path):
    record = exported(PLAIN, tmp_path).record()
    with pytest.raises(UserError, match="damaged"):
        Table.from_record(record | {"moves": record["moves"][1:]})
    with pytest.raises(UserError, match="Upgrade"):
        Table.from_record(record | {"version": 2})


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "mmjax.export.scheduler", raising=False)
    try:
        from mmjax.export.scheduler import DiffusersScheduler
    finally:
        sys.modules.pop("mmjax.export.scheduler", None)
    for use, extra in [
        (mmjax.from_torch, "torch"),
        (mmjax.from_diffusers, "diffusers"),
        (DiffusersScheduler.from_pretrained, "diffusers"),
    ]:
        with pytest.raises(UserError, match=rf"mmjax\[{extra}\]"):
            use("fast")
