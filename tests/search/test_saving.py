"""A sampler's file. A budget of one step leaves the search almost nothing to do."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import mmjax
from mmjax import UserError, swf
from mmjax.flows.fingerprint import fingerprint
from mmjax.sampling.source import SourceDistribution

KEY = jax.random.key(0)
DATA, SOURCE, OBSERVED = np.random.default_rng(0).standard_normal((3, 400, 2), np.float32)
CLASSES = np.random.default_rng(0).choice([4, 9], 400, p=[0.25, 0.75]).astype(np.int32)
QUICK = {"key": KEY, "budget": 1, "count": 400, "batch_size": 400, "solvers": ["euler"]}


def flow(t, x, cond):
    return cond["observed"] - x / 2


@pytest.fixture(scope="module")
def sampler():
    return mmjax.improve(flow, DATA, cond={"observed": OBSERVED}, source=SOURCE, **QUICK)


@pytest.fixture(scope="module")
def sliced():
    return swf.fit(DATA, key=KEY, particles=400, directions=50)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.safetensors"


def holds_any(path, *arrays):
    content = path.read_bytes()
    return any(row.tobytes() in content for rows in arrays for row in rows)


def test_source_points_and_conditions_are_saved_only_when_asked(sampler, path):
    sampler.save(path)
    assert not holds_any(path, SOURCE, OBSERVED, DATA)
    loaded, cond = mmjax.load(path, flow), {"observed": OBSERVED[0]}
    assert loaded.cost == sampler.cost
    expected = sampler.from_noise(SOURCE[:5], KEY, cond=cond)
    np.testing.assert_array_equal(loaded.from_noise(SOURCE[:5], KEY, cond=cond), expected)
    with pytest.raises(UserError, match=r"from_noise\(points"):
        loaded(KEY, 5, cond=cond)

    sampler.save(path, with_data=True)
    assert holds_any(path, SOURCE)
    np.testing.assert_array_equal(mmjax.load(path, flow)(KEY, 5), sampler(KEY, 5))


def test_a_sampler_without_its_conditions_says_which_to_pass_and_saves_again(sampler, path):
    from_noise = replace(sampler, source=SourceDistribution(None, {"observed": OBSERVED}))
    from_noise.save(path)
    mmjax.load(path, flow).save(path)
    loaded, cond = mmjax.load(path, flow), {"observed": OBSERVED[:5]}
    with pytest.raises(UserError, match=r"cond=, as \{observed: float32\[count, 2\]\}"):
        loaded(KEY, 5)
    np.testing.assert_array_equal(loaded(KEY, 5, cond=cond), from_noise(KEY, 5, cond=cond))


def test_classes_keep_their_frequencies_but_not_their_order_and_ids_are_left_out():
    kept = SourceDistribution(None, CLASSES).without_data().conditions
    np.testing.assert_array_equal(kept, SourceDistribution(None, CLASSES).conditions)
    np.testing.assert_array_equal(np.sort(kept), np.sort(CLASSES))
    np.testing.assert_array_equal(
        kept, SourceDistribution(SOURCE, CLASSES[::-1]).without_data().conditions
    )
    assert SourceDistribution(None, np.arange(400)).without_data().conditions.shape == (0,)


def test_a_file_of_format_1_opens_with_its_rows_and_is_saved_without_them(sampler, path):
    points, cond = jax.device_get((sampler.source.points, sampler.source.conditions))
    record = {"format_version": 1, "solver": "euler", "grid": [0, 1], "plan": [], "shape": [2]}
    record |= {"findings": ["euler", [0, 1], 32, [1, 1, 1, 0], [2, 1, 1, 0], None, 0, "none helps"]}
    record |= {"conditions": "{'observed': 0}", "probe": fingerprint(flow, (2,), cond), "legs": []}
    arrays = {"points": points, "conditions/0": cond["observed"]}
    save_file(arrays, path, {"mmjax": json.dumps(record)})
    loaded = mmjax.load(path, flow)
    np.testing.assert_array_equal(loaded(KEY, 5), sampler(KEY, 5))
    assert (loaded.findings.plain.fd, loaded.findings.reason) == (2, "none helps")
    loaded.save(path)
    assert not holds_any(path, SOURCE, OBSERVED)


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2].ljust(len(content), b"\0"),
        lambda content: content[:-1] + bytes([content[-1] ^ 1]),
        lambda content: content[:-4],
        lambda content: content.replace(b'"F32"', b'"I32"', 1),
        lambda content: content.replace(b'shape\\": [\\n    2', b'shape\\": [\\n    3', 1),
    ],
    ids=["half zeroed", "one bit", "cut", "a type", "the record"],
)
def test_a_damaged_file_is_refused(sampler, sliced, tmp_path, damage):
    sampler.save(tmp_path / "sampler", with_data=True)
    sliced.save(tmp_path / "sliced")
    for name, load in [("sampler", lambda path: mmjax.load(path, flow)), ("sliced", swf.load)]:
        (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
        with pytest.raises(UserError, match=f"{name} is damaged"):
            load(tmp_path / name)


def test_saving_replaces_only_a_file_of_the_same_kind(sampler, sliced, tmp_path):
    np.save(tmp_path / "data.npy", DATA)
    save_file({"weights": DATA}, tmp_path / "model.safetensors")
    (tmp_path / "folder").mkdir()
    for name, model in [("sampler", sampler), ("sliced", sliced)]:
        (tmp_path / name).touch()
        model.save(tmp_path / name)
        model.save(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    for model, other in [(sampler, "sliced"), (sliced, "sampler")]:
        for name in ("data.npy", "model.safetensors", "folder", other):
            with pytest.raises(UserError, match="not replaced"):
                model.save(tmp_path / name)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["plain", "jitted"])
def test_weights_that_a_function_closes_over_are_read_anew(wrap, path, tmp_path):
    weights = {"shift": 1.0}
    velocity, options = wrap(lambda t, x: 0 * x + weights["shift"]), QUICK | {"workdir": tmp_path}

    def shift_of(sampler):
        return float(mmjax.sample(sampler.velocity, 0 * DATA, steps=1, solver="euler").mean())

    first = mmjax.improve(velocity, DATA, **options)
    assert shift_of(first) == 1
    weights["shift"] = 2.0
    first.save(path)
    with pytest.raises(UserError, match="fitted to another flow"):
        mmjax.load(path, velocity)
    assert shift_of(mmjax.improve(velocity, DATA, **options)) == 2
    assert len(list(tmp_path.glob("improve-*"))) == 2
    weights["shift"] = 1.0
    assert shift_of(mmjax.load(path, velocity)) == 1
