import json
from dataclasses import replace

import jax
import numpy as np
import pytest

import mmjax
from mmjax import UserError
from mmjax.data.dataset import Dataset, Subset
from mmjax.data.units import Units
from mmjax.experiment.features import Features
from mmjax.experiment.metrics import ReferenceSet, find_copies
from mmjax.main import main
from mmjax.training import feature_classifier


def saved(path, **arrays):
    np.savez(path, **arrays)
    return str(path)


def test_compare_prints_json_alone_with_the_closed_form_distance(tmp_path, capsys):
    rows = np.random.default_rng(0).normal(size=(500, 3))
    a, b = saved(tmp_path / "a.npz", x=np.add(rows, [3, 4, 0])), saved(tmp_path / "b.npz", x=rows)
    assert main(["compare", a, b]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["fd"] == pytest.approx(25)
    assert found["kid"] > 10 * found["kid_se"] > 0
    assert max(found["precision"], found["recall"]) < 0.6
    assert "fid" not in found
    same = mmjax.compare(b, b)
    assert [same[key] for key in ("fd", "swd")] == pytest.approx([0, 0], abs=1e-9)
    assert same["precision"] == same["recall"] == same["copies"] == 1


def test_the_reference_is_its_makers_training_part_unless_a_split_is_named(tmp_path):
    rows = np.random.default_rng(0).normal(size=(70, 3))
    source = saved(tmp_path / "a.npz", x_train=rows[:50], x_test=rows[50:])
    found = [mmjax.compare(source, source, split=split)["protocol"] for split in (None, "test")]
    assert [(p["count"], p["reference"]["count"]) for p in found] == [(50, 50), (50, 20)]
    assert mmjax.compare(source, source, split="test")["copies"] > 0.8


def test_compare_gives_a_runs_own_figures(tmp_path):
    config = mmjax.load_config("digits:smoke")
    config.correctors, config.evaluation.solvers = (), ()
    results = mmjax.run(config, tmp_path)
    (row,) = results["rows"]
    found = mmjax.compare(tmp_path / row["samples"], "digits", split="test")
    assert {key: found[key] for key in row["metrics"]} == pytest.approx(row["metrics"], rel=1e-3)
    assert results["real"]["metrics"]["copies"] < 0.02


def test_too_many_pixels_are_refused_before_training(tmp_path):
    config = mmjax.default_config()
    config.data.source = saved(tmp_path / "a.npz", x=np.zeros((9, 256, 256, 3), np.uint8))
    config.flow.batch_size, config.correctors = jax.device_count(), ()
    with pytest.raises(UserError, match="too many to compare as pixels"):
        mmjax.run(config, tmp_path / "run")


def test_a_mirrored_copy_counts_where_training_mirrors():
    images = np.random.default_rng(0).integers(0, 256, (20, 6, 6, 3), np.uint8)
    train, samples = (Subset.whole(Dataset(x)) for x in (images, images[:4, :, ::-1]))
    units = Units.fit(train, False)
    assert [find_copies(samples, train, units, flip)[1].copies for flip in (False, True)] == [0, 1]


def test_reference_statistics_are_cached_under_their_whole_protocol(cache):
    data = Subset.whole(mmjax.load_data("moons", "validation"))
    seen = []

    def fd(reference, **protocol):
        def extract(batches):
            for batch in batches:
                seen.append(len(batch))
                yield batch

        seen.clear()
        features = Features({"features": "mine", "weights": "a", "resize": "b"} | protocol, extract)
        return ReferenceSet(reference, features).metrics(Subset.whole(Dataset(data[:7])))[
            "fd"
        ], sum(seen) - 7

    first, read = fd(data)
    assert read == len(data)
    assert fd(data) == (first, 0)
    assert fd(data, weights="c")[1] == fd(data, resize="c")[1] == len(data)
    assert fd(data.at_most(99))[1] == fd(replace(data, indices=np.arange(99)))[1] == 99

    files = {path: path.read_bytes() for path in cache.glob("statistics/*.safetensors")}
    for path, neighbour in zip(files, np.roll(list(files), 1), strict=True):
        path.write_bytes(files[neighbour])
    with pytest.raises(UserError, match="other inputs"):
        fd(data)


@pytest.mark.slow
def test_classifier_features_see_shapes_and_are_trained_once(tmp_path, monkeypatch):
    monkeypatch.setattr(
        feature_classifier,
        "TRAIN_CONFIG",
        replace(feature_classifier.TRAIN_CONFIG, train_steps=150),
    )
    real = mmjax.load_data("digits", "test").examples
    # Each pixel keeps its distribution, and the digits are gone.
    shuffled = np.random.default_rng(0).permuted(real, axis=0)
    near = mmjax.compare(saved(tmp_path / "a.npz", x=real), "digits", features="classifier")
    monkeypatch.delattr(feature_classifier, "take_steps")
    far = mmjax.compare(saved(tmp_path / "b.npz", x=shuffled), "digits", features="classifier")
    assert far["fd"] > 10 * near["fd"]
    assert far["protocol"] == near["protocol"]
    with pytest.raises(UserError, match="class labels"):
        mmjax.compare("digits", tmp_path / "a.npz", features="classifier")
