"""torchcfm's small MLP, with the same layers on both sides: training, solvers and marginals."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from sides import DEVICE, our_training, take, their_solve, their_training, to_torch
from timing import Row, timed
from torchcfm.models import MLP
from torchcfm.optimal_transport import OTPlanSampler

import mmjax
from mmjax.fields import field_arguments
from mmjax.pretrained.weights import fill


class Ours(nn.Module):
    @nn.compact
    def __call__(self, t: jax.Array, x: jax.Array) -> jax.Array:
        h = jnp.column_stack([x, jnp.broadcast_to(t, len(x))])
        for name in "024":
            h = nn.selu(nn.Dense(64, name=name)(h))
        return nn.Dense(x.shape[1], name="6")(h)


class Theirs(MLP):
    def forward(self, t: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return super().forward(torch.column_stack([x, t.expand(len(x))]))


def rows(scratch: Path) -> Iterator[Row]:
    random, data = np.random.default_rng(0), mmjax.load_data("checkerboard").examples
    model = Theirs(2, time_varying=True).to(DEVICE)
    for batch, steps in [(128, 300), (256, 100)]:
        theirs = their_training(model, data, batch, clip_and_average=False)
        found = timed(take(our_training(Ours(), data, batch), steps), take(theirs, steps))
        ours, theirs = (timing.per(steps) for timing in found)
        yield Row(f"Small MLP, an OT-CFM step of {batch}", ours, "torchcfm", theirs)

    for shape in [(128, 32, 32, 3), (1_024, 2)]:
        x0, x1 = random.standard_normal((2, *shape), np.float32)
        peer = partial(OTPlanSampler("exact").sample_plan, to_torch(x0), to_torch(x1))
        ours, theirs = timed(
            partial(mmjax.couple, random, x0, x1), lambda peer=peer: peer()[0].cpu()
        )
        yield Row(f"Exact coupling of {shape}", ours, "torchcfm", theirs)

    tensors = {name: tensor.cpu().numpy() for name, tensor in model.net.state_dict().items()}
    weights = jax.device_put(fill(Ours(), field_arguments((2,)), tensors, str))
    velocity = jax.tree_util.Partial(Ours().apply, weights)
    # torchdiffeq's rk4 is the 3/8 rule.
    solves = [("euler", 100, 1_024), ("euler", 100, 20_000), ("midpoint", 50, 1_024)]
    for solver, steps, count in [*solves, ("rk4_38", 25, 1_024), ("dopri5", 1, 1_024)]:
        x = random.standard_normal((count, 2), np.float32)
        ours, theirs = timed(
            partial(mmjax.sample, velocity, x, steps=steps, solver=solver),
            partial(their_solve, model, to_torch(x), solver.removesuffix("_38"), steps),
        )
        yield Row(f"Small MLP, {count:,} samples, {solver} x {steps}", ours, "torchcfm", theirs)

    x = data[:4_096]
    ours, theirs = timed(
        partial(mmjax.backward_marginals, velocity, x, steps=10, solver="rk4_38"),
        partial(their_solve, model, to_torch(x), "rk4", 10, backwards=True),
    )
    yield Row("Small MLP, 4,096 backward marginals", ours, "torchdiffeq", theirs)
