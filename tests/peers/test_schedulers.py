"""Solvers and schedules against diffusers' schedulers, around a network that is a formula."""

import diffusers
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import mmjax
from mmjax.pytorch.schedules import read_scheduler

NOISE = np.linspace(-2, 2, 6, dtype=np.float32).reshape(3, 2)


def network(xp, timestep, x):
    return 0.9 * x + xp.sin(x + timestep / 300) / 20


@pytest.mark.parametrize("steps", [3, 20])
@pytest.mark.parametrize(
    ("scheduler", "solver"),
    [
        (diffusers.DPMSolverMultistepScheduler(), "dpmpp_2m"),
        (diffusers.UniPCMultistepScheduler(), "unipc"),
        (diffusers.UniPCMultistepScheduler(prediction_type="sample"), "unipc"),
        (diffusers.EulerDiscreteScheduler(timestep_spacing="leading"), "euler"),
        (diffusers.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction"), "dpmpp_2m"),
    ],
)
def test_a_solver_takes_its_schedulers_steps(scheduler, solver, steps):
    pipeline = read_scheduler(scheduler, (1, 1, 1), 1, packs=False)
    flow = mmjax.Flow(pipeline.adapt(lambda k, x: network(jnp, k, x)), pipeline=pipeline)
    scheduler.set_timesteps(steps)
    x = torch.from_numpy(NOISE) * scheduler.init_noise_sigma
    for k in scheduler.timesteps:
        x = scheduler.step(network(torch, k, scheduler.scale_model_input(x, k)), k, x).prev_sample
    ours = mmjax.Sampler(flow, (2,), pipeline.grid(steps), solver).from_noise(NOISE)
    np.testing.assert_allclose(ours, x, rtol=1e-4, atol=1e-4)


def test_ipndm_takes_its_schedulers_steps():
    scheduler = diffusers.IPNDMScheduler()
    scheduler.set_timesteps(8)
    # Its first step divides by a signal of 0, so both start from the second.
    signal, noise = scheduler.alphas[1:].numpy(), scheduler.betas[1:].numpy()
    times = signal / (signal + noise)

    def velocity(t, x):
        size = jnp.hypot(t, 1 - t)
        mixture, out = x / size, network(jnp, 0, x / size)
        data, epsilon = t * mixture - (1 - t) * out, (1 - t) * mixture + t * out
        return (data - epsilon) / size

    x = torch.from_numpy(NOISE)
    for k in scheduler.timesteps[1:]:
        x = scheduler.step(network(torch, 0, x), k, x).prev_sample
    start = NOISE * np.hypot(times[0], 1 - times[0])
    ours = mmjax.sample(velocity, start, times=times, solver="ipndm")
    np.testing.assert_allclose(ours, x, atol=1e-4)
