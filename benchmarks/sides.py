"""OT-CFM training and ODE solves in mmjax and in torchcfm, as each library's examples do them."""

import copy
from collections.abc import Callable, Iterator
from itertools import count, islice

import jax
import numpy as np
import torch
import torchdiffeq
from torchcfm import ExactOptimalTransportConditionalFlowMatcher

import mmjax
from mmjax.experiment.flow import flow_loss
from mmjax.fields import field_arguments
from mmjax.training.loop import take_steps
from mmjax.training.step import TrainConfig, Trainer

ON_GPU = jax.default_backend() == "gpu"
DEVICE = "cuda" if ON_GPU else "cpu"


def to_torch(x: np.ndarray) -> torch.Tensor:
    tensor = torch.tensor(np.asarray(x), device=DEVICE)
    return tensor.permute(0, 3, 1, 2).contiguous() if tensor.ndim == 4 else tensor


def take(steps: Iterator[object], number: int) -> Callable[[], object]:
    """Returns a function that takes the next `number` steps."""

    def work() -> object:
        *_, last = islice(steps, number)
        return last.item() if isinstance(last, torch.Tensor) else last

    return work


def our_training(net: object, data: np.ndarray, batch: int, **options: object) -> Iterator[object]:
    def pairs(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(start)
        x1 = data[rng.integers(len(data), size=batch)]
        return mmjax.couple(rng, rng.standard_normal(x1.shape, np.float32), x1), x1

    train_config, example = TrainConfig(10**9, batch, 1e-3), field_arguments(data.shape[1:])
    trainer = Trainer(net, example, flow_loss, train_config, seed=0, **options)
    return (metrics for _, _, metrics in take_steps(trainer, trainer.initial_state(), pairs))


def their_training(
    model: torch.nn.Module, data: np.ndarray, batch: int, *, clip_and_average: bool
) -> Iterator[torch.Tensor]:
    """Yields torchcfm's steps. Only its CIFAR-10 script clips gradients and averages weights."""
    matcher, examples = ExactOptimalTransportConditionalFlowMatcher(0.0), to_torch(data)
    optimiser, weights = torch.optim.Adam(model.parameters(), 1e-3), model.state_dict()
    average = copy.deepcopy(weights)
    for _ in count():
        optimiser.zero_grad()
        x1 = examples[torch.randint(len(examples), (batch,))]
        t, x, velocity = matcher.sample_location_and_conditional_flow(torch.randn_like(x1), x1)
        loss = torch.mean((model.train()(t, x) - velocity) ** 2)
        loss.backward()
        if clip_and_average:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        for name, weight in weights.items() if clip_and_average else ():
            average[name].copy_(0.9999 * average[name] + 0.0001 * weight)
        yield loss


@torch.no_grad()
def their_solve(
    model: torch.nn.Module, x: torch.Tensor, solver: str, steps: int, backwards: bool = False
) -> np.ndarray:
    """Returns the final state, or backwards every state. It uses torchdiffeq, as torchcfm does."""
    times = torch.linspace(int(backwards), int(not backwards), steps + 1, device=DEVICE)
    path = torchdiffeq.odeint(model.eval(), x, times, method=solver, rtol=1e-5, atol=1e-5)
    return (path if backwards else path[-1:]).cpu().numpy()
