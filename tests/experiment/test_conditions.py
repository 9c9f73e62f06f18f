"""Runs with classes, and with a data set in place of noise. The classes lie at -5 and 5."""

import jax
import numpy as np
import pytest
from PIL import Image

import mmjax
from mmjax import UserError
from mmjax.main import main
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


def test_a_folder_with_some_of_the_classes_is_inverted_under_their_names(config, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 100, (60, 2, 2), np.uint8)
    for number, picture in enumerate(pixels):
        name, lift = [("dark", 0), ("light", 150)][number % 2]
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

    np.testing.assert_allclose(latents("one"), latents("both")[30:], atol=1e-5)
    (tmp_path / "one/light").rename(tmp_path / "one/pale")
    with pytest.raises(UserError, match=r"'pale'.*dark, light"):
        latents("one")
