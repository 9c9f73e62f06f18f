"""Runs with classes, and with a data set in place of noise. The classes lie at -5 and 5."""

import jax
import numpy as np
import pytest
from PIL import Image

import mmjax
from mmjax import UserError
from mmjax.main import main
from mmjax.storage.files import read_record, write_record
from tests.helpers import tiny_config


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.where(np.arange(900) % 3, 7, 3)
    rows = np.random.default_rng(0).normal(size=(900, 2)) + np.where(labels == 7, 5, -5)[:, None]
    np.savez("two.npz", x=rows.astype(np.float32), y=labels)
    config = tiny_config()
    config.data.update(source="two.npz", standardise=True)
    config.flow.update(train_steps=300, checkpoint_every=300, coupling="exact")
    config.sampler.update(solver="midpoint", steps=3)
    config.score.at_steps = config.classifier.at_steps = config.sliced.at_steps = (0, 3)
    config.marginals.update(backward_count=0, forward_count=0)
    config.schedule.update(presets=(), betas=())
    config.evaluation.solvers = ()
    return config


def generated(*flags):
    assert main(["generate", "--workdir=run", "--out=a.npz", "--overwrite", *flags]) == 0
    return np.load("a.npz")["samples"]


@pytest.mark.slow
def test_a_conditional_flow_carries_its_labels_through_every_stage(config):
    config.flow.conditional, config.sampler.guidance_scale = True, 1.2
    config.correctors, config.schedule.search = ("score", "classifier", "sliced"), "whole"
    config.diagnosis.count = 64
    results = mmjax.run(config, "run")
    for row in ("midpointx3", "midpointx3+sliced_whole0", "midpointx3+score_whole3"):
        assert (generated(f"--row={row}", "--label=3") < 0).mean() > 0.98
        assert (generated(f"--row={row}", "--label=7") > 0).mean() > 0.98
    assert (generated() > 0).mean() == pytest.approx(2 / 3, abs=0.04)
    # Under the wrong class, data would not invert to anything like noise.
    assert results["diagnosis"]["round_trip"] < 0.1
    assert results["diagnosis"]["distances"][0] < 1

    sampler, free = mmjax.load("run", row="midpointx3"), mmjax.load_flow("run")
    assert results["rows"][0]["nfe"] == sampler.cost == 12
    with pytest.raises(UserError, match="classes from 0 to 1"):
        sampler(jax.random.key(0), 1, cond=np.array([7]))
    x, classes = np.zeros((2, 2), np.float32), np.arange(2)
    expected = 1.2 * free(0.5, x, classes) - 0.2 * free(0.5, x, np.full(2, -1))
    np.testing.assert_allclose(sampler.velocity(0.5, x, classes), expected, atol=1e-5)

    config.sampler.guidance_scale, config.correctors, config.diagnosis.count = 1.0, (), 0
    unguided = mmjax.run(config, "run")
    assert unguided["networks"]["flow"] == results["networks"]["flow"]
    assert unguided["rows"][0]["samples"] != results["rows"][0]["samples"]

    found = mmjax.invert_data("run", "two.npz", "noise.npz", split="test", trace="exact")
    # The entropy of a unit Gaussian in the plane, which the data's units must give back.
    assert found["nats"] == pytest.approx(-np.log(2 * np.pi * np.e), abs=0.4)
    test = mmjax.load_data("two.npz", "test").examples
    np.testing.assert_allclose(np.load("noise.npz")["reconstructions"], test, atol=0.01)

    config.flow.update(pretrained="run", conditional=False)
    with pytest.raises(UserError, match=r"Set flow\.conditional=true"):
        mmjax.run(config, "other")


@pytest.mark.slow
def test_guidance_steers_an_unconditional_flow_to_the_asked_class(config, capsys):
    config.correctors, config.guidance.at_steps = ("guidance",), (0, 1)
    config.guidance.update(train_steps=200, learning_rate=1e-2, batch_size=32)
    config.schedule.max_corrections = 3
    results = mmjax.run(config, "run")
    assert "guidance" in results["chosen"]
    assert (generated("--label=3") < 0).mean() > 0.9
    assert (generated("--label=7") > 0).mean() > 0.9
    for flag, message in [("--row=midpointx3", "knows no classes"), ("--label=0", "from: 3, 7")]:
        assert main(["generate", "--workdir=run", "--out=b.npz", "--label=3", flag]) == 1
        assert message in capsys.readouterr().err
    assert mmjax.load("run", row="midpointx3").from_noise(np.zeros((1, 2))).shape == (1, 2)


@pytest.mark.slow
def test_a_flow_between_data_sets_carries_each_held_out_point_once(config, tmp_path):
    earlier = mmjax.load_data("two.npz").examples[:600] + np.float32([4, 0])
    np.save("earlier.npy", earlier)
    config.flow.update(source="earlier.npy", path="schrodinger_bridge", path_sigma=0.05)
    config.correctors = ("sliced",)
    results = mmjax.run(config, "run")
    samples = np.load(tmp_path / "run" / results["rows"][0]["samples"])["samples"]
    assert len(np.unique(samples, axis=0)) == len(samples) == results["count"] == 120

    moved = generated("--source=earlier.npy", "--row=midpointx3")
    np.testing.assert_allclose(np.median(moved - earlier, axis=0), [-4, 0], atol=0.5)
    (tmp_path / "earlier.npy").unlink()
    again = generated("--row=midpointx3")
    np.testing.assert_allclose(np.sort(again, axis=0), np.sort(samples, axis=0), atol=1e-4)
    with pytest.raises(UserError, match="would repeat"):
        mmjax.generate("run", "b.npz", count=121)
    with pytest.raises(UserError, match="no density"):
        mmjax.invert_data("run", "two.npz", "b.npz", trace="exact")


@pytest.mark.slow
def test_another_files_classes_are_matched_to_the_runs_by_name(config, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 100, (60, 2, 2), np.uint8)
    for number, picture in enumerate(pixels):
        name, lift = [("1", 0), ("2", 150)][number % 2]
        for folder in ["both", "one"][: 1 + number % 2]:
            (tmp_path / folder / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture + np.uint8(lift)).save(f"{folder}/{name}/{number}.png")
    config.data.source, config.flow.conditional, config.correctors = "both", True, ()
    config.flow.update(train_steps=50, batch_size=16)
    mmjax.run(config, "run")

    def latents(folder):
        options = {"solver": "euler", "steps": 2, "batch_size": 30, "overwrite": True}
        mmjax.invert_data("run", folder, "a.npz", **options)
        return np.load("a.npz")["latents"]

    whole, (images, places) = latents("both"), mmjax.load_data("both")
    np.testing.assert_allclose(latents("one"), whole[30:], atol=1e-5)
    np.savez("first.npz", x=images[:30], y=places[:30] + 1.0)
    np.testing.assert_allclose(latents("first.npz"), whole[:30], atol=1e-5)

    # A run that was told no names takes a folder's classes in order, if it has them all.
    results = read_record(tmp_path / "run/results.json")
    write_record(tmp_path / "run/results.json", results | {"label_names": []})
    np.testing.assert_array_equal(latents("both"), whole)
    write_record(tmp_path / "run/results.json", results)

    (tmp_path / "both/1").rename(tmp_path / "both/3")
    with pytest.raises(UserError, match=r"class '3'.*1, 2"):
        latents("both")
    config.flow.pretrained = "run"
    with pytest.raises(UserError, match=r"classes \['1', '2'\].*\['2', '3'\]"):
        mmjax.run(config, "other")


@pytest.mark.slow
def test_columns_keep_their_meaning_in_other_files_and_runs(config):
    rows = np.abs(mmjax.load_data("two.npz").examples) * np.float32([30, 1])
    np.save("data.npy", rows)
    np.savetxt("hw.csv", rows, delimiter=",", header="h,w", comments="")
    np.savetxt("wh.csv", rows[:, ::-1], delimiter=",", header="w,h", comments="")
    config.data.source, config.flow.source, config.correctors = "data.npy", "hw.csv", ()
    config.flow.train_steps = 10
    mmjax.run(config, "run")
    np.testing.assert_array_equal(generated("--source=wh.csv"), generated("--source=hw.csv"))
    config.flow.pretrained, config.data.log1p = "run", True
    with pytest.raises(UserError, match=r"without data\.log1p"):
        mmjax.run(config, "other")
    config.data.update(source="wh.csv", log1p=False)
    with pytest.raises(UserError, match=r"columns \['h', 'w'\].*\['w', 'h'\]"):
        mmjax.run(config, "other")
