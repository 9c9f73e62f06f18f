"""The flow makes N(MEAN, STD²) in the plane. The data is that, or a bent or shifted copy."""

import logging
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import mmjax
from mmjax import UserError
from tests.helpers import MEAN, STD, Counted, gaussian_velocity

KEY, FRESH = jax.random.split(jax.random.key(0))
NOISE = np.random.default_rng(0).normal(size=(3_000, 2)).astype(np.float32)
RIGHT = MEAN + STD * NOISE
BENT = RIGHT + np.float32([0, 2]) * np.cos(NOISE[:, :1])
SMALL = {"key": KEY, "budget": 8, "count": 4_000, "batch_size": 400, "solvers": ["euler", "ab2"]}


def network(weights, t, x):
    """The exact velocity, at the price of a small network's arithmetic."""
    return gaussian_velocity(t, x) + (x @ weights @ weights.T)


FLOW = Partial(network, jnp.zeros((2, 5_000)))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("improve")
    return mmjax.improve(FLOW, BENT, workdir=workdir, **SMALL), workdir


def test_it_reaches_data_that_the_flow_misses_within_the_budget(found):
    sampler, _ = found
    assert sampler.cost <= 8
    x = np.asarray(sampler(FRESH, 2_000))
    off_the_curve = x[:, 1] - MEAN - 2 * np.cos((x[:, 0] - MEAN) / STD)
    np.testing.assert_allclose(np.quantile(off_the_curve, [0.16, 0.84]), [-STD, STD], atol=0.1)
    findings = sampler.findings
    assert findings.corrected.fd < findings.plain.fd / 10
    assert 0 < findings.error < findings.gain / 3
    assert f"{findings.gain:.3g} ± " in str(findings)


def test_a_saved_sampler_gives_the_same_samples_and_refuses_another_flow(found, tmp_path):
    sampler, path = found[0], tmp_path / "sampler.safetensors"
    sampler.save(path)
    loaded = mmjax.load(path, FLOW)
    np.testing.assert_array_equal(loaded(FRESH, 50), sampler(FRESH, 50))
    assert (loaded.findings, loaded.cost) == (sampler.findings, sampler.cost)
    with pytest.raises(UserError, match="fitted to another flow"):
        mmjax.load(path, Partial(network, jnp.full((2, 5_000), 1e-3)))
    with pytest.raises(UserError, match="with its velocity"):
        mmjax.load(path)


def test_a_killed_search_goes_on_to_the_same_sampler_and_redoes_nothing(found, tmp_path):
    sampler, workdir = found[0], shutil.copytree(found[1], tmp_path / "copy")
    for name in ("check-*.json", "trials/trial-*.json", "sliced-*/corrector.safetensors"):
        next(workdir.glob(f"*/{name}")).unlink()
    kept = {path: path.stat().st_mtime_ns for path in workdir.rglob("*.json")}
    again = mmjax.improve(FLOW, BENT, workdir=workdir, **SMALL)
    assert again.findings == sampler.findings
    np.testing.assert_array_equal(again(FRESH, 50), sampler(FRESH, 50))
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    rounded = Partial(network, jnp.full((2, 5_000), 1e-5))
    assert mmjax.improve(rounded, BENT, workdir=workdir, **SMALL).findings == sampler.findings
    mmjax.improve(FLOW, BENT[1:], workdir=workdir, **SMALL | {"budget": 1})
    assert len(list(workdir.iterdir())) == 2


@pytest.mark.slow
def test_corrections_that_the_validation_data_dislikes_are_dropped(caplog):
    with caplog.at_level(logging.WARNING):
        sampler = mmjax.improve(FLOW, BENT, validation=RIGHT[::-1], **SMALL)
    assert (sampler.corrections, sampler.solver) == ((), "ab2")
    assert "No correction is applied" in caplog.text


def test_a_flow_that_varies_too_little_does_not_pass_for_real_on_few_examples():
    data = MEAN + 1.3 * STD * np.random.default_rng(0).standard_normal((300, 64), np.float32)
    options = SMALL | {"count": 400, "solvers": ["ab2"]}
    findings = mmjax.improve(gaussian_velocity, data, **options).findings
    assert findings.plain.fd < findings.real.fd
    assert findings.plain.recall < findings.real.recall - 0.2
    assert "already scores" not in str(findings)


def test_a_flow_too_cheap_for_any_transport_says_so_and_a_bound_module_compiles_once():
    class Flow(nn.Module):
        def __call__(self, t, x):
            traces.append(t)
            return gaussian_velocity(t, x)

    traces, options = [], SMALL | {"budget": 1, "batch_size": 8, "solvers": ["euler"]}
    sampler = mmjax.improve(Flow().bind({}), BENT, **options)
    assert "NFE, and the budget leaves 0." in str(sampler.findings)
    assert len(traces) < 20


@pytest.mark.slow
def test_conditions_go_with_their_samples_and_into_the_file(tmp_path):
    def flow(t, x, classes):
        return FLOW(t, x)

    classes = np.where(np.arange(len(RIGHT)) % 2, 9, 4)
    data = RIGHT + np.float32(classes[:, None] == 9)
    mmjax.improve(flow, data, cond=classes, **SMALL).save(tmp_path / "a")
    sampler = mmjax.load(tmp_path / "a", flow)
    means = [sampler(FRESH, 500, cond=np.full(500, label)).mean() for label in (4, 9, 6)]
    np.testing.assert_allclose(means, [MEAN, MEAN + 1, MEAN], atol=0.1)
    assert sampler(FRESH, 500).mean() == pytest.approx(MEAN + 0.5, abs=0.1)


@pytest.mark.slow
def test_latents_of_any_shape_start_from_their_own_source_and_are_judged_in_given_features(
    tmp_path,
):
    def flow(t, x, cond):
        return cond["shift"][0] + 0 * FLOW(t, x.reshape(-1, 2)).reshape(x.shape)

    source = np.random.default_rng(1).uniform(size=(1_000, 2, 1, 2, 1)).astype(np.float32)
    cond = {"shift": (np.round(source),)}
    data, features = 2 * source + np.round(source), Counted(lambda t, x: x[:, :, 0, :, 0])
    options = SMALL | {
        "source": source,
        "features": lambda x: features(0.0, x),
        "solvers": ["euler"],
    }
    mmjax.improve(flow, data, cond=cond, **options).save(tmp_path / "a", with_data=True)
    x = mmjax.load(tmp_path / "a", flow)(FRESH, 500)
    assert features.times
    assert (x.mean(), x.std()) == pytest.approx((data.mean(), data.std()), abs=0.06)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"budget": 0.5}, "budget must be a number from 1 up"),
        ({"solvers": ["dopri5"]}, "Choose from: euler"),
        ({"data": np.zeros((500, 2), np.uint8)}, "floating-point"),
        ({"data": RIGHT[:50]}, "16 or more examples"),
        ({"data": RIGHT * np.float32([1, np.nan])}, "NaN"),
        ({"cond": np.arange(5)}, "a row for each"),
        ({"cond": np.arange(3_000), "validation": RIGHT}, "a pair"),
        ({"cond": np.arange(3_000)}, "must be JAX-traceable"),
        ({"source": NOISE[:, :1]}, r"of shape \(2,\) in source"),
        ({"features": np.sum}, "a row of numbers for each"),
        ({"velocity": lambda t, x: 1e9 * x**3}, "Every solver reached NaN"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        mmjax.improve(**{"velocity": FLOW, "data": RIGHT} | SMALL | changes)
