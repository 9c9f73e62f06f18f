"""From a pipeline, through `improve`, a run or the command line, back into the pipeline."""

import json
from functools import partial

import jax
import numpy as np
import pytest

import mmjax
from mmjax.main import main
from mmjax.search.teacher import teacher_samples
from tests.helpers import tiny_config
from tests.peers import tiny_pipelines as build
from tests.peers.test_pipelines import (
    PROMPTS,
    SHORT,
    assert_same_images,
    install,
    noise,
    pipeline_images,
)
from tests.peers.tiny_pipelines import tiny

KEY = jax.random.key(0)
IMAGES = 200, 16, 16, 3
SMALL = {"key": KEY, "count": 300, "solvers": ["ab2"], "batch_size": 64}


def test_real_images_are_matched_by_a_sampler_that_the_pipeline_can_run(tmp_path):
    pipe = tiny(build.ddpm)
    flow = mmjax.from_diffusers(pipe)
    data = 0.4 + 0.2 * np.random.default_rng(0).standard_normal((300, *flow.shape), np.float32)
    for wrong, message in [(data.clip(0, 1), "from -1 to 1"), (data[..., :4], "of shape")]:
        with pytest.raises(mmjax.UserError, match=message):
            mmjax.improve(flow, wrong, budget=4, **SMALL)
    sampler = mmjax.improve(flow, data, budget=4, correctors=["moments"], **SMALL)
    assert sampler.findings.helped
    sampler.save(tmp_path / "sampler")
    install(pipe, mmjax.load(tmp_path / "sampler", flow), tmp_path / "fast")
    images = pipeline_images(pipe, {}, 4)
    assert_same_images(images, sampler.from_noise(noise(flow.shape)))
    assert (images.mean(), images.std()) == pytest.approx((0.7, 0.1), abs=0.02)


def test_a_fitted_solver_gives_the_same_images_in_the_pipeline(tmp_path):
    pipe = tiny(build.ddpm)
    flow = mmjax.from_diffusers(pipe, flops=1e9)
    data = 0.4 + 0.2 * np.random.default_rng(0).standard_normal((300, *flow.shape), np.float32)
    sampler = mmjax.improve(flow, data, budget=2, **SMALL)
    assert list(sampler.correctors) == ["gaussian_start", "band_gains"]
    install(pipe, sampler, tmp_path)
    with pytest.warns(UserWarning, match="one more call"):
        images = pipeline_images(pipe, {}, 2)
    assert_same_images(images, sampler.from_noise(noise(flow.shape)))


def test_a_guided_latent_pipeline_is_improved_without_data(tmp_path):
    pipe = tiny(build.sd)
    flow = mmjax.from_diffusers(pipe, **PROMPTS)
    options = SMALL | {"count": 128, "solvers": ["euler", "midpoint"], "correctors": ["moments"]}
    mmjax.improve(flow, budget=6, **options).save(tmp_path / "sampler")
    sampler, x0 = mmjax.load(tmp_path / "sampler", flow), noise(flow.shape)
    assert sampler.cost <= 6
    np.testing.assert_array_equal(sampler(KEY, 4), sampler(KEY, 4, cond=[0, 1, 0, 1]))
    install(pipe, sampler, tmp_path)
    assert_same_images(pipeline_images(pipe, PROMPTS, 3), sampler.from_noise(x0))
    lists = json.loads((tmp_path / "schedule.json").read_text())
    assert [len(lists[solver]["timesteps"]) for solver in options["solvers"]] == [3, 1]


def test_a_workdir_sees_any_changed_prompt_and_a_teacher_has_the_pipelines_times(tmp_path):
    sizes = {"budget": 1, "count": 110, "batch_size": 110, "seed": 0, "workdir": tmp_path}
    for middle in ("a fox", "blurry"):
        prompts = ["a", "a", middle, "a", "a"]
        flow = mmjax.from_diffusers(tiny(build.flux), prompt=prompts, **SHORT | {"width": 16})
        teacher_samples(flow, flow.shape, None, None, **sizes)
    first, _ = tmp_path.glob("teacher-*/forward-*/inputs.json")
    times = json.loads(first.read_text())["inputs"]["base"]["times"]
    np.testing.assert_allclose(times, flow.pipeline.grid(16))


def test_a_run_refuses_a_pipeline_whose_classes_the_data_lacks(tmp_path):
    tiny(build.dit).save_pretrained(tmp_path / "model")
    np.save(
        tmp_path / "images.npy", np.random.default_rng(0).integers(256, size=IMAGES, dtype="u1")
    )
    config = tiny_config()
    config.data.source, config.flow.pretrained = (
        str(tmp_path / n) for n in ("images.npy", "model")
    )
    with pytest.raises(mmjax.UserError, match="has 1000 prompts or classes"):
        mmjax.run(config, tmp_path / "run")


def test_the_command_fits_a_saved_pipeline_to_a_file_of_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (pipe := tiny(build.ddpm)).save_pretrained("model")
    np.save("images.npy", np.random.default_rng(0).integers(150, 210, (200, 8, 8, 3), np.uint8))
    # No solver can take a random network to this data, and its moments show the data's units.
    with_moments = partial(mmjax.improve, correctors=["moments"], solvers=["euler"])
    monkeypatch.setattr("mmjax.experiment.exporting.improve", with_moments)
    command = ["improve", "model", "--budget=2", "--count=200", "--batch-size=64", "--out=fast"]
    assert main([*command, "--data=images.npy"]) == 0
    pipe.scheduler = mmjax.DiffusersScheduler.from_pretrained("fast")
    assert pipeline_images(pipe, {"batch_size": 16}, 2).mean() == pytest.approx(180 / 255, abs=0.02)

    np.save("small.npy", np.zeros((200, 4, 4, 3), np.uint8))
    for flag, message in [("--data=small.npy", "of shape (8, 8, 3)"), ("--prompt=a", "takes no")]:
        assert main([*command, flag]) == 1
        assert message in capsys.readouterr().err


def test_a_pipeline_that_names_other_code_is_refused(tmp_path, capsys):
    tiny(build.ddpm).save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    (tmp_path / "model_index.json").write_text(json.dumps(index | {"unet": ["mine", "UNet"]}))
    assert main(["improve", str(tmp_path), "--budget=2", f"--out={tmp_path / 'fast'}"]) == 1
    assert "needs code from 'mine'" in capsys.readouterr().err


def test_a_run_corrects_a_latent_pipeline_and_exports_its_sampler(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (pipe := tiny(build.sd)).save_pretrained("model")
    np.save("images.npy", np.random.default_rng(0).integers(256, size=IMAGES, dtype="u1"))
    config = tiny_config()
    config.data.source, config.flow.pretrained = "images.npy", "model"
    config.pipeline.update(prompt="a fox", guidance_scale=2.0)
    config.sampler.steps, config.correctors = 2, ("moments",)
    config.schedule.update(presets=(), search="whole")
    config.marginals.update(backward_count=64, forward_count=64)
    config.evaluation.count = config.batch_size = 32
    results = mmjax.run(config, "run")
    assert [row["nfe"] for row in results["rows"][:2]] == [4, 4]

    assert main(["generate", "--workdir=run", "--out=a.npz"]) == 1
    assert "--flow=MODEL" in capsys.readouterr().err
    assert main(["generate", "--workdir=run", "--flow=model", "--count=4", "--out=a.npz"]) == 0
    assert np.load("a.npz")["samples"].shape == (4, 16, 16, 3)

    assert main(["export", "--workdir=run", "--flow=model", "--out=fast"]) == 0
    sampler = mmjax.load("run", "model")
    assert len(sampler.corrections) == 1
    pipe.scheduler = mmjax.DiffusersScheduler.from_pretrained("fast")
    images = pipeline_images(pipe, {"prompt": ["a fox"] * 2, "guidance_scale": 2.0}, 2)
    assert_same_images(images, sampler.from_noise(noise(sampler.shape)).transpose(0, 3, 1, 2))
