"""What calling PyTorch from mmjax costs, and what an exported scheduler costs.

Needs the diffusers extra, and downloads google/ddpm-cifar10-32:

    python benchmarks/pytorch.py --batch 16 --rounds 7
"""

import argparse
import tempfile
import time
from collections.abc import Callable

import jax
import numpy as np
import torch
from diffusers import DDPMPipeline

import mmjax
from mmjax import moments

STEPS = 4
DEVICE = torch.accelerator.current_accelerator(True) or "cpu"


def clock() -> float:
    """The wall time, once the accelerator has done what it was given."""
    if DEVICE != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], object]) -> float:
    started = clock()
    work()
    return clock() - started


def compare_loops(pipe: DDPMPipeline, noise: np.ndarray, rounds: int) -> None:
    """Euler steps of one module, through mmjax and in a bare loop. The two take turns."""

    def velocity(t: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return -pipe.unet(x, 999 * (1 - t)).sample

    @torch.inference_mode()
    def bare() -> np.ndarray:
        x = torch.from_numpy(noise).to(DEVICE)
        for t in torch.arange(STEPS, device=DEVICE) / STEPS:
            x = x + velocity(t, x) / STEPS
        return x.cpu().numpy()

    def ours() -> np.ndarray:
        return np.asarray(mmjax.sample(flow, noise, steps=STEPS, solver="euler"))

    flow = mmjax.from_torch(velocity, device=DEVICE)
    np.testing.assert_allclose(ours(), bare(), atol=1e-4)
    # [rounds, side]. Each side goes first in half of the rounds.
    orders = (-1 if n % 2 else 1 for n in range(rounds))
    times = np.array([[seconds(side) for side in (ours, bare)[::n]][::n] for n in orders])
    ratios = times[:, 0] / times[:, 1]
    print(
        f"mmjax over a bare loop: median {np.median(ratios):.3f}, "
        f"from {ratios.min():.3f} to {ratios.max():.3f}. "
        f"The bare loop takes {np.median(times[:, 1]):.3g} s."
    )


@torch.inference_mode()
def scheduler_share(pipe: DDPMPipeline, noise: np.ndarray) -> None:
    """UniPC with moments matched after each step, which is the most that a scheduler does."""
    flow = mmjax.from_diffusers(pipe)
    samples, target = np.random.default_rng(1).standard_normal((2, 64, *flow.shape))
    corrector = jax.tree_util.Partial(moments.corrector, moments.fit(samples, target))
    corrections = tuple(mmjax.Correction(n + 1, corrector, 1.0) for n in range(STEPS))
    sampler = mmjax.Sampler(flow, flow.shape, np.linspace(0, 1, STEPS + 1), "unipc", corrections)
    with tempfile.TemporaryDirectory() as folder:
        sampler.export(folder)
        scheduler = mmjax.DiffusersScheduler.from_pretrained(folder)
    for _ in range(2):
        model, whole, x = 0.0, -clock(), torch.from_numpy(noise).to(DEVICE)
        scheduler.set_timesteps(STEPS)
        for k in scheduler.timesteps:
            scaled = scheduler.scale_model_input(x, k)
            model -= clock()
            out = pipe.unet(scaled, k).sample
            model += clock()
            x = scheduler.step(out, k, x).prev_sample
        whole += clock()
    miss = np.abs(x.cpu().numpy() - sampler.from_noise(noise)).max()
    print(f"The scheduler takes {whole / model - 1:.2%} of the model's time.")
    print(f"Its samples differ from the sampler's by at most {miss:.1e}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    arguments = parser.parse_args()
    pipe = DDPMPipeline.from_pretrained(arguments.model).to(DEVICE)
    noise = np.random.default_rng(0).standard_normal((arguments.batch, 3, 32, 32), np.float32)
    print(f"Batch {arguments.batch}, {STEPS} steps, on {DEVICE}.")
    compare_loops(pipe, noise, arguments.rounds)
    scheduler_share(pipe, noise)


if __name__ == "__main__":
    main()
