import diffusers
import jax
import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMPipeline, UNet2DModel
from diffusers.training_utils import EMAModel

import mmjax
from mmjax import UserError
from mmjax.pretrained.pipelines import read_pipeline
from tests.helpers import python
from tests.peers.torch_helpers import nchw, nhwc, noise, on_the_hub, randomised

SMALL = {
    "sample_size": 8,
    "block_out_channels": (16, 24),
    "norm_num_groups": 4,
    "layers_per_block": 1,
    "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
    "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
}


def saved(folder, scheduler=None, dtype=torch.float32, **options):
    model = randomised(UNet2DModel(**SMALL | options))
    DDPMPipeline(model.to(dtype), scheduler or DDIMScheduler()).save_pretrained(folder)
    return model.float()


def assert_same_network(flow, model, x):
    for timestep in (0, 431, 999):
        expected = nhwc(model(nchw(x), timestep).sample)
        np.testing.assert_allclose(jax.jit(flow.network)(timestep, x), expected, atol=1e-4)


def assert_euler_is_ddim(flow, model, scheduler, x, steps):
    scheduler.set_timesteps(steps)
    expected = nchw(x)
    for timestep in scheduler.timesteps:
        expected = scheduler.step(model(expected, timestep).sample, timestep, expected).prev_sample
    times = [*np.asarray(flow.times)[scheduler.timesteps], 1]
    start = x * np.hypot(times[0], 1 - times[0])
    ours = mmjax.sample(flow, start, times=times, solver="euler")
    np.testing.assert_allclose(ours, nhwc(expected), atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16},
        {"attention_head_dim": None, "downsample_padding": 0, "norm_eps": 1e-2},
        {"flip_sin_to_cos": False, "freq_shift": 1, "layers_per_block": 2},
        {"in_channels": 1, "out_channels": 1, "sample_size": (8, 12)},
    ],
)
def test_the_network_matches(tmp_path, options):
    model = saved(tmp_path, **options)
    x = noise(2, 8, 12, model.config.in_channels)
    assert_same_network(mmjax.load_flow(tmp_path), model, x)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"timestep_spacing": "trailing"},
        {"beta_schedule": "squaredcos_cap_v2"},
        {"beta_schedule": "scaled_linear", "prediction_type": "sample"},
        {"trained_betas": np.linspace(0.01, 0.2, 50).tolist(), "num_train_timesteps": 50},
        {
            "prediction_type": "v_prediction",
            "rescale_betas_zero_snr": True,
            "timestep_spacing": "trailing",
        },
    ],
)
def test_euler_steps_are_ddim_steps(tmp_path, options):
    scheduler = DDIMScheduler(clip_sample=False, **options)
    model = saved(tmp_path, scheduler)
    assert_euler_is_ddim(mmjax.load_flow(tmp_path), model, scheduler, noise(2, 8, 8, 3), steps=10)


@pytest.mark.parametrize(("safe", "variant"), [(False, None), (True, "fp16"), (False, "fp16")])
def test_other_weight_files_load_in_jax_and_in_pytorch(tmp_path, safe, variant):
    model = randomised(UNet2DModel(**SMALL)).half()
    pipe = DDPMPipeline(model, DDIMScheduler())
    pipe.save_pretrained(tmp_path, safe_serialization=safe, variant=variant)
    assert not (tmp_path / "unet/diffusion_pytorch_model.safetensors").exists()
    flow, x = mmjax.load_flow(tmp_path), noise(2, 8, 8, 3)
    assert_same_network(flow, model.float(), x)
    in_pytorch = read_pipeline(str(tmp_path))(0.5, nchw(x).numpy())
    np.testing.assert_allclose(np.moveaxis(in_pytorch, 1, -1), flow(0.5, x), atol=1e-2)


def test_a_model_that_emamodel_saved_loads(tmp_path):
    model = saved(tmp_path)
    ema = EMAModel(model.parameters(), model_cls=UNet2DModel, model_config=model.config)
    ema.save_pretrained(tmp_path / "unet")
    assert "optimization_step" in (tmp_path / "unet/config.json").read_text()
    assert_same_network(mmjax.load_flow(tmp_path), model, noise(2, 8, 8, 3))


def test_the_sigmoid_schedule_matches(tmp_path):
    scheduler = diffusers.DDPMScheduler(beta_schedule="sigmoid")
    saved(tmp_path, scheduler)
    t = mmjax.load_flow(tmp_path).times
    np.testing.assert_allclose(t**2 / (t**2 + (1 - t) ** 2), scheduler.alphas_cumprod, rtol=1e-4)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [("ScoreSdeVeScheduler", "beta_schedule"), ("FlowMatchEulerDiscreteScheduler", "FlowMatch")],
)
def test_other_kinds_of_scheduler_are_refused(tmp_path, scheduler, message):
    saved(tmp_path, getattr(diffusers, scheduler)())
    with pytest.raises(UserError, match=message):
        mmjax.load_flow(tmp_path)


def test_googles_cifar_model_matches_and_loads_without_torch():
    name = on_the_hub("google/ddpm-cifar10-32")
    model, flow, x = UNet2DModel.from_pretrained(name), mmjax.load_flow(name), noise(2, 32, 32, 3)
    assert_same_network(flow, model, x)
    assert_euler_is_ddim(flow, model, DDIMScheduler.from_pretrained(name, clip_sample=False), x, 5)
    check = f"import mmjax, sys; mmjax.load_flow({name!r}); print('torch' in sys.modules)"
    assert python("-c", check).stdout == "False\n"


def test_googles_cifar_model_keeps_the_brightness_of_cifar_from_t_0():
    flow = mmjax.load_flow(on_the_hub("google/ddpm-cifar10-32"))
    x1 = mmjax.sample(flow, noise(8, 32, 32, 3), steps=10, solver="euler")
    assert abs(x1.mean()) < 0.2
