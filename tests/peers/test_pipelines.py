"""Pipelines as flows, and exported samplers as their schedulers."""

import copy
import gc
import json
import subprocess
import sys
import weakref
from dataclasses import replace

import diffusers
import jax
import numpy as np
import pytest
import torch
from jax.tree_util import Partial

import mmjax
from mmjax import Correction, UserError, moments
from mmjax.correctors.denoiser import denoiser_displacement
from mmjax.sampling.cost import flops_per_nfe
from tests.peers import tiny_pipelines as build
from tests.peers.tiny_pipelines import tiny

PROMPTS = {"prompt": ["a fox", "a harbour"]}
NEGATIVE = PROMPTS | {"negative_prompt": "blurry"}
SHORT = {"max_sequence_length": 6, "height": 16, "width": 24}
# Each family's pipeline and keywords, the solver of its scheduler, and the NFE of a step.
FAMILIES = {
    "ddpm": (build.ddpm, {}, "euler", 1),
    "ldm": (build.ldm, {}, "euler", 1),
    "ldm_text": (build.ldm_text, PROMPTS | {"guidance_scale": 2.0}, "euler", 2),
    "dit": (build.dit, {"class_labels": [3, 7]}, "dpmpp_2m", 2),
    "sd": (build.sd, NEGATIVE | {"width": 24, "height": 16}, "unipc", 2),
    "sdxl": (build.sdxl, PROMPTS | {"width": 24}, "euler", 2),
    "sd3": (build.sd3, PROMPTS | SHORT, "euler", 2),
    "flux": (build.flux, PROMPTS | SHORT, "euler", 1),
}
VARIANTS = {
    "dit_unguided": (build.dit, {"class_labels": [3, 7], "guidance_scale": 1}, "dpmpp_2m", 1),
    "sdxl_negative": (build.sdxl, NEGATIVE | {"clip_skip": 1}, "euler", 2),
    "flux_negative": (build.flux, NEGATIVE | SHORT | {"true_cfg_scale": 2.0}, "euler", 2),
}
GRID = np.array([0, 0.55, 0.7, 1])


def noise(shape, dtype=torch.float32):
    return torch.randn(2, *shape, generator=torch.manual_seed(1), dtype=dtype).float().numpy()


def pipeline_images(pipe, options, steps):
    options = dict(options or {"batch_size": 2})
    if "negative_prompt" in options:
        options["negative_prompt"] = [options["negative_prompt"]] * 2
    generator = torch.manual_seed(1)
    return pipe(**options, num_inference_steps=steps, generator=generator, output_type="np").images


def assert_same_images(images, samples, atol=1e-4):
    assert np.mean((images > 0) & (images < 1)) > 0.2, "Clipped images would agree anyway."
    ours = np.clip(np.asarray(samples) / 2 + 0.5, 0, 1).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(images, ours, atol=atol)


def install(pipe, sampler, folder):
    sampler.export(folder)
    pipe.scheduler = mmjax.DiffusersScheduler.from_pretrained(folder)
    return pipe.scheduler


def moments_for(shape):
    x, target = np.random.default_rng(0).standard_normal((2, 16, *shape))
    target = 0.3 * (target + np.roll(target, 1, axis=3)) + np.linspace(0, 1, shape[2])
    return Partial(moments.corrector, moments.fit(x, target))


@pytest.fixture(scope="module")
def ddpm_sampler():
    flow = mmjax.from_diffusers(tiny(build.ddpm))
    corrections = (Correction(3, moments_for(flow.shape), 1.0),)
    return mmjax.Sampler(flow, flow.shape, GRID, "ab2", corrections, budget=4)


@pytest.fixture(scope="module")
def ddpm_folder(ddpm_sampler, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    ddpm_sampler.export(folder)
    return folder


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_a_flow_gives_its_pipelines_images(name):
    family, options, solver, nfe = (FAMILIES | VARIANTS)[name]
    pipe = tiny(family)
    flow = mmjax.from_diffusers(pipe, **options)
    sampler = mmjax.Sampler(flow, flow.shape, flow.pipeline.grid(4), solver)
    assert_same_images(pipeline_images(pipe, options, 4), sampler.from_noise(noise(flow.shape)))
    assert sampler.cost == 4 * nfe


@pytest.mark.filterwarnings("ignore:This sampler moves the noise")
@pytest.mark.parametrize("name", FAMILIES)
def test_an_exported_scheduler_gives_the_samplers_images(name, tmp_path):
    family, options, _, nfe = FAMILIES[name]
    pipe = tiny(family)
    flow = mmjax.from_diffusers(pipe, **options)
    denoiser, match = Partial(denoiser_displacement, flow, 0.2), moments_for(flow.shape)
    corrections = [(0, match, 0.3), (2, denoiser, 0.5), (2, match, 0.2), (3, match, 0.8)]
    sampler = mmjax.Sampler(
        flow, flow.shape, GRID.clip(0.2), "unipc", tuple(Correction(*c) for c in corrections)
    )
    expected = sampler.from_noise(noise(flow.shape))
    assert len(install(pipe, sampler, tmp_path).timesteps) == 4
    for _ in range(2):
        assert_same_images(pipeline_images(pipe, options, 4), expected)
    assert 4 * nfe < sampler.cost < 4 * nfe + 1


@pytest.mark.parametrize("first", [0, 0.6])
def test_a_pipeline_with_no_hook_makes_a_further_call_only_to_move_the_noise(
    first, ddpm_sampler, tmp_path
):
    pipe, calls = tiny(build.ddpm), []
    sampler = replace(ddpm_sampler, grid=np.array([first, 0.7, 0.8, 1]))
    moved = replace(sampler, corrections=(replace(sampler.corrections[0], step=0),))
    with pipe.unet.register_forward_hook(lambda *_: calls.append(1)):
        install(pipe, sampler, tmp_path)
        pipeline_images(pipe, {}, 4)
        assert len(calls) == 3
        scheduler = install(pipe, moved, tmp_path)
        with pytest.warns(UserWarning, match="one more call"):
            images = pipeline_images(pipe, {}, 4)
        assert len(calls) == 3 + 4
        x = torch.from_numpy(noise((3, 8, 8))).to(pipe.device) * scheduler.init_noise_sigma
        for k in scheduler.timesteps:
            out = pipe.unet(scheduler.scale_model_input(x, k), k).sample
            x = scheduler.step(out, k, x).prev_sample
        assert len(calls) == 3 + 4 + 3
    assert_same_images(images, x.cpu())
    with pytest.warns(UserWarning, match="one more call"):
        scheduler.step(x, scheduler.timesteps[0], x)
    with pytest.raises(UserError, match="Call scale_model_input"):
        scheduler.step(x, scheduler.timesteps[1], x)


@pytest.mark.parametrize(("name", "dtype"), [("sdxl", torch.float16), ("flux", torch.bfloat16)])
def test_half_precision_stays_close(name, dtype, tmp_path):
    family, options, *_ = FAMILIES[name]
    pipe = copy.deepcopy(tiny(family)).to(dtype=dtype)
    flow = mmjax.from_diffusers(pipe, **options)
    sampler = mmjax.Sampler(flow, flow.shape, GRID, "ab2")
    expected = sampler.from_noise(noise(flow.shape, dtype))
    assert all(p.dtype == dtype and not p.is_inference() for p in pipe.vae.parameters())
    install(pipe, sampler, tmp_path)
    assert_same_images(pipeline_images(pipe, options, 3), expected, atol=0.05)


def test_a_callbacks_change_to_the_latents_counts_as_in_a_stock_scheduler(tmp_path):
    family, options, *_ = FAMILIES["sd3"]
    pipe = tiny(family)
    flow = mmjax.from_diffusers(pipe, **options)
    options = options | {
        "callback_on_step_end": lambda pipe, n, t, given: {"latents": given["latents"].mul_(0.7)}
    }
    stock = pipeline_images(pipe, options, 3)
    install(pipe, mmjax.Sampler(flow, flow.shape, flow.pipeline.grid(3), "euler"), tmp_path)
    np.testing.assert_allclose(pipeline_images(pipe, options, 3), stock, atol=1e-4)


def test_only_moments_tie_a_scheduler_to_a_size(tmp_path):
    family, options, *_ = FAMILIES["flux"]
    pipe, larger = tiny(family), options | {"height": 32}
    small, large = (mmjax.from_diffusers(pipe, **each) for each in (options, larger))
    sampler = mmjax.Sampler(small, small.shape, GRID, "ab2")
    install(pipe, sampler, tmp_path)
    expected = mmjax.sample(large, noise(large.shape), times=GRID, solver="ab2")
    assert_same_images(pipeline_images(pipe, larger, 3), expected)
    corrections = (Correction(3, moments_for(small.shape), 1.0),)
    install(pipe, replace(sampler, corrections=corrections), tmp_path)
    with pytest.raises(UserError, match="size that it was fitted for"):
        pipeline_images(pipe, larger, 3)


def test_a_scheduler_refuses_what_it_was_not_fitted_for(ddpm_folder, tmp_path):
    scheduler = mmjax.DiffusersScheduler.from_pretrained(ddpm_folder)
    with pytest.raises(UserError, match="num_inference_steps=3 or 4, not 50"):
        scheduler.set_timesteps(50)
    with pytest.raises(UserError, match="no sigmas="):
        scheduler.set_timesteps(sigmas=[1, 0.9, 0.1])
    with pytest.raises(UserError, match="image-to-image"):
        scheduler.set_begin_index(1)
    with pytest.raises(UserError, match="all of scheduler"):
        scheduler.step(torch.zeros(1, 3, 8, 8), scheduler.timesteps[1], torch.zeros(1, 3, 8, 8))
    build.ddim().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="not an exported"):
        mmjax.DiffusersScheduler.from_pretrained(tmp_path)


def test_a_scheduler_is_saved_copied_and_swapped_as_others_are(ddpm_sampler, ddpm_folder, tmp_path):
    pipe = tiny(build.ddpm)
    stock = pipeline_images(pipe, {}, 4)
    scheduler = pipe.scheduler = mmjax.DiffusersScheduler.from_pretrained(ddpm_folder)
    expected = ddpm_sampler.from_noise(noise((3, 8, 8)))
    pipe.save_pretrained(tmp_path)
    for other in (
        copy.deepcopy(scheduler),
        mmjax.DiffusersScheduler.from_config(scheduler.config),
        mmjax.DiffusersScheduler.from_pretrained(tmp_path, subfolder="scheduler"),
    ):
        pipe.scheduler = other
        assert_same_images(pipeline_images(pipe, {}, 4), expected)
    loaded = diffusers.DDPMPipeline.from_pretrained(tmp_path)
    assert_same_images(pipeline_images(loaded, {}, 4), expected)
    again = replace(ddpm_sampler, velocity=mmjax.from_diffusers(pipe))
    np.testing.assert_allclose(again.from_noise(noise((3, 8, 8))), expected, atol=1e-6)
    # DDIMPipeline makes its own scheduler from the config, but keeps one that is set afterwards.
    pipe = diffusers.DDIMPipeline(pipe.unet, scheduler)
    np.testing.assert_allclose(pipeline_images(pipe, {}, 4), stock, atol=1e-6)
    pipe.scheduler = scheduler
    assert_same_images(pipeline_images(pipe, {}, 4), expected)


def test_a_scheduler_runs_in_a_process_that_never_imports_jax(ddpm_folder):
    script = """
import sys, torch, mmjax
scheduler = mmjax.DiffusersScheduler.from_pretrained(sys.argv[1])
scheduler.set_timesteps(4)
x = torch.randn(1, 3, 8, 8) * scheduler.init_noise_sigma
for k in scheduler.timesteps:
    x = scheduler.step(scheduler.scale_model_input(x, k).tanh(), k, x).prev_sample
assert x.isfinite().all() and not {"jax", "jaxlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, ddpm_folder], check=True)
    assert {path.suffix for path in ddpm_folder.iterdir()} == {".json"}


@pytest.mark.parametrize("name", ["sd", "sd3"])
def test_the_plain_lists_give_a_stock_scheduler_the_samplers_times(name, tmp_path):
    family, options, *_ = FAMILIES[name]
    pipe = tiny(family)
    flow = mmjax.from_diffusers(pipe, **options)
    sampler = mmjax.Sampler(flow, flow.shape, GRID, "euler")
    calls = install(pipe, sampler, tmp_path).timesteps
    lists = json.loads((tmp_path / "schedule.json").read_text())["euler"]
    if name == "sd":
        stock = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
        stock.set_timesteps(sigmas=lists["sigmas"])
    else:
        stock = diffusers.FlowMatchEulerDiscreteScheduler.from_config(
            pipe.scheduler.config, shift=1
        )
        stock.set_timesteps(sigmas=lists["sigmas"][:-1])
    np.testing.assert_allclose(stock.sigmas, lists["sigmas"], rtol=1e-6)
    np.testing.assert_allclose(stock.timesteps, calls, atol=0.3)
    np.testing.assert_allclose(lists["timesteps"], calls, atol=0.7)


def test_images_are_encoded_to_the_latents_that_decode_takes():
    pipe = tiny(build.sd3)
    flow = mmjax.from_diffusers(pipe, prompt="a fox", max_sequence_length=6)
    images = np.tanh(noise((3, 16, 16)))
    expected = pipe.vae(torch.from_numpy(images).to(pipe.device)).sample.cpu()
    np.testing.assert_allclose(flow.decode(flow.encode(images)), expected, atol=1e-4)
    assert mmjax.backward_marginals(flow, images, steps=2, solver="euler").shape == (3, 2, 4, 8, 8)
    with pytest.raises(UserError, match="channels first"):
        mmjax.invert(flow, images.transpose(0, 2, 3, 1), steps=2)


def test_samples_take_the_prompts_in_turn_or_by_index():
    flow = mmjax.from_diffusers(tiny(build.sd), **PROMPTS)
    sampler, key = mmjax.Sampler(flow, flow.shape, GRID, "euler"), jax.random.key(0)
    in_turn, second = sampler(key, 2), sampler(key, 2, cond=1)
    np.testing.assert_allclose(in_turn[1], second[1], atol=1e-5)
    np.testing.assert_allclose(sampler.draw(key, np.array([1, 0]))[::-1], in_turn, atol=1e-5)
    assert np.abs(in_turn[0] - second[0]).max() > 1e-3
    with pytest.raises(Exception, match="from 0 to 1 for each sample"):
        sampler(key, 2, cond=2).block_until_ready()


def test_a_pipelines_weights_are_freed_with_its_flow():
    pipe = build.ldm()
    flow, weights = mmjax.from_diffusers(pipe), [weakref.ref(pipe.unet), weakref.ref(pipe.vqvae)]
    del pipe
    gc.collect()
    images = mmjax.sample(flow, noise(flow.shape), steps=1, solver="ab2")
    assert np.isfinite(mmjax.invert(flow, images, steps=1, solver="ab2")).all()
    del flow
    gc.collect()
    assert [each() for each in weights] == [None, None]


def test_guidance_doubles_the_nfe_and_not_the_flops_of_one():
    pipe = tiny(build.dit)
    plain, guided = (mmjax.from_diffusers(pipe, guidance_scale=scale) for scale in (1, 4))
    assert (plain.nfe, guided.nfe, len(guided.conditions)) == (1, 2, 1000)
    flops = [flops_per_nfe(flow, flow.shape, None) for flow in (plain, guided)]
    assert flops[1] == pytest.approx(flops[0], rel=0.05)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (build.ddpm, PROMPTS, "takes no prompt="),
        (build.sd, {}, "needs prompt="),
        (build.sd, PROMPTS | {"guidance_rescale": 0.7}, "takes no guidance_rescale="),
        (build.sd, PROMPTS | {"negative_prompt": ["a", "fox"]}, "one string"),
        (build.sd3, PROMPTS | {"height": 18}, "multiple of 4"),
        (build.dit, {"class_labels": [1000]}, "from 0 to 999"),
        (build.dit, {"class_labels": "fox"}, "get_label_ids"),
    ],
)
def test_keywords_that_a_pipeline_cant_follow_are_refused(family, options, message):
    with pytest.raises(UserError, match=message):
        mmjax.from_diffusers(tiny(family), **options)


def test_other_pipelines_and_schedulers_are_refused_by_name():
    pipe = tiny(build.sd)
    editing = diffusers.StableDiffusionImg2ImgPipeline(
        **pipe.components, requires_safety_checker=False
    )
    with pytest.raises(UserError, match="StableDiffusionImg2ImgPipeline is not supported"):
        mmjax.from_diffusers(editing)
    with pytest.raises(UserError, match="from_diffusers"):
        mmjax.from_torch(pipe)
    with pytest.raises(UserError, match="guidance_scale="):
        mmjax.classifier_free(mmjax.from_diffusers(pipe, **PROMPTS), 2.0)
    for kind in (diffusers.LCMScheduler, diffusers.ScoreSdeVeScheduler):
        pipe.scheduler = kind()
        with pytest.raises(UserError, match=f"{kind.__name__}.* is not supported"):
            mmjax.from_diffusers(pipe, **PROMPTS)
