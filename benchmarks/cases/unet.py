"""The CIFAR-10 UNet: sampling and an OT-CFM training step."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from sides import DEVICE, ON_GPU, our_training, take, their_solve, their_training, to_torch
from timing import Row, timed
from torchcfm.models.unet.unet import UNetModelWrapper

import mmjax
from mmjax.nets.unet import UNet
from mmjax.sampling.cost import count_flops

BATCH, STEPS = (128, 10) if ON_GPU else (16, 1)
NAME = "CIFAR-10 UNet" + " in mixed precision" * ON_GPU


class InBfloat16(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = torch.compile(model) if ON_GPU else model

    def forward(self, t: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16):
            return self.model(t, x).float()


def rows(scratch: Path) -> Iterator[Row]:
    options = {"num_heads": 4, "num_head_channels": 64, "dropout": 0.1}
    shipped = UNetModelWrapper((3, 32, 32), 128, 2, **options).to(DEVICE)
    torch.save({"ema_model": shipped.state_dict()}, scratch / "flow.pt")
    last = copy.deepcopy(shipped).to(memory_format=torch.channels_last)
    peers = {"torchcfm as shipped": shipped, "torchcfm, channels last": last}
    tuned = "torchcfm, in bfloat16" + ", compiled" * ON_GPU
    x = np.random.default_rng(0).standard_normal((BATCH, 32, 32, 3), np.float32)

    velocity = mmjax.load_flow(scratch / "flow.pt", head_channels=64, mixed_precision=True)
    sample = partial(mmjax.sample, velocity, x, steps=STEPS, solver="euler")
    yield Row("CIFAR-10 UNet, first call with compiling", *timed(sample, repeats=1, warm=False))
    solves = (partial(their_solve, m, to_torch(x), "euler", STEPS) for m in peers.values())
    ours, *theirs = (timing.per(BATCH * STEPS) for timing in timed(sample, *solves))
    for name, timing in zip(peers, theirs, strict=True):
        yield Row(f"{NAME}, an image in a batch of {BATCH}", ours, name, timing)
    # A CPU without bfloat16 would take minutes for the whole batch.
    few = to_torch(x if ON_GPU else x[:2])
    (timing,) = timed(partial(their_solve, InBfloat16(last), few, "euler", STEPS), repeats=1)
    yield Row("The same", ours, tuned, timing.per(len(few) * STEPS))

    square = jnp.ones((8192 if ON_GPU else 2048,) * 2, jnp.bfloat16 if ON_GPU else jnp.float32)
    (peak,) = timed(lambda: jax.jit(jnp.matmul)(square, square))
    limit = peak.per(2 * len(square) ** 3 / count_flops(velocity, x.shape[1:]))
    yield Row("The same", ours, "The direct convolutions' FLOPs at a matmul's rate", limit)

    if not ON_GPU:
        one = partial(mmjax.sample, velocity, x[:1], steps=1, solver="euler")
        ours, timing = timed(one, partial(their_solve, shipped, to_torch(x[:1]), "euler", 1))
        yield Row("CIFAR-10 UNet, one image alone", ours, "torchcfm as shipped", timing)

    peers |= {tuned: InBfloat16(copy.deepcopy(last))} if ON_GPU else {}
    loops = [our_training(UNet(), x, BATCH, mixed_precision=True)]
    loops += [their_training(model, x, BATCH, clip_and_average=True) for model in peers.values()]
    ours, *theirs = (each.per(STEPS) for each in timed(*(take(s, STEPS) for s in loops), repeats=2))
    for name, timing in zip(peers, theirs, strict=True):
        yield Row(f"{NAME}, a training step of {BATCH}", ours, name, timing)
