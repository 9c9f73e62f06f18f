"""The time to reach a quality, from one frozen UNet that torchcfm has trained on the digits.

The quality is the FD of its dopri5 samples, within 2%, in features that improve doesn't see. Each
side's cheapest sampler that reaches it is found on the validation split, and timed on other noise.
"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import torch
from sides import DEVICE, take, their_solve, their_training, to_torch
from timing import Row, Timing, peak_gigabytes, timed
from torchcfm.models.unet.unet import UNetModelWrapper

import mmjax
from mmjax.data.dataset import Dataset, Subset
from mmjax.data.sources import read_source
from mmjax.data.splits import split_source
from mmjax.data.units import Units
from mmjax.experiment.features import load_features
from mmjax.experiment.metrics import ReferenceSet

COUNT = 1_000


def rows(scratch: Path) -> Iterator[Row]:
    torch.manual_seed(0)
    train, validation, test = split_source(read_source("digits"))
    units = Units.fit(train, standardise=False)
    data, features = units.encode(train[:]), load_features("classifier", "", train, units)
    model = UNetModelWrapper((1, 8, 8), 32, 1, channel_mult=(1, 1)).to(DEVICE)
    take(their_training(model, data, 64, clip_and_average=False), 1_000)()
    torch.save(model.state_dict(), scratch / "flow.pt")
    velocity = mmjax.load_flow(scratch / "flow.pt", heads=1)
    tuning, fresh = np.random.default_rng(0).standard_normal((2, COUNT, 8, 8, 1), np.float32)

    def theirs(solver: str, steps: int, x: np.ndarray) -> np.ndarray:
        return their_solve(model, to_torch(x), solver, steps)[0].transpose(0, 2, 3, 1)

    def fd(samples: np.ndarray, split: object = validation) -> float:
        return ReferenceSet(split, features).metrics(Subset.whole(Dataset(units.decode(samples))))[
            "fd"
        ]

    goal = 1.02 * fd(theirs("dopri5", 1, tuning))
    counts = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
    steps = next((n for n in counts if fd(theirs("euler", n, tuning)) <= goal), None)
    options = {"key": jax.random.key(0), "validation": units.encode(validation[:]), "count": 5_000}
    for budget in counts:
        started = time.perf_counter()
        sampler = mmjax.improve(velocity, data, budget=budget, **options)
        fitting = Timing(time.perf_counter() - started, peak_gigabytes())
        if fd(sampler.from_noise(tuning)) <= goal:
            break
    else:
        raise RuntimeError("improve didn't reach the quality of dopri5.")
    yield Row(f"Digits UNet, fitting improve at a budget of {budget}", fitting)

    peers = {"dopri5": partial(theirs, "dopri5", 1, fresh)}
    peers |= {f"euler x {steps}": partial(theirs, "euler", steps, fresh)} if steps else {}
    ours, *others = timed(partial(sampler.from_noise, fresh), *peers.values(), repeats=1)
    work = f"Digits UNet, {COUNT:,} samples of test FD {fd(sampler.from_noise(fresh), test):.3g}"
    for (name, solve), timing in zip(peers.items(), others, strict=True):
        yield Row(work, ours, f"torchcfm, {name}, FD {fd(solve(), test):.3g}", timing)
