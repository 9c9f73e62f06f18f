"""The one training loop: given a network, a loss and batches, it returns EMA weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Int, PRNGKeyArray, PyTree
from threadpoolctl import threadpool_limits

from mmjax.errors import UserError
from mmjax.fields import Arguments, Scalar
from mmjax.fitting.devices import on_every_device, split_over_devices
from mmjax.fitting.progress import progress_bar
from mmjax.fitting.training_log import TrainingLog
from mmjax.storage.checkpoints import open_checkpoints

# `loss(network, key, *batch)` returns named terms, whose sum is minimised.
Loss: TypeAlias = Callable[..., dict[str, Scalar]]
# `batches(start, stop)` returns those examples of an endless stream, always the same ones.
Batches: TypeAlias = Callable[[int, int], tuple[PyTree, ...]]

_LOG_EVERY = 50


@dataclass(frozen=True)
class Recipe:
    """How to train. `batch_size` is global: it is split over the devices."""

    train_steps: int
    batch_size: int
    learning_rate: float
    warmup_steps: int = 0
    linear_decay: bool = False
    clip_norm: float = 1.0
    ema_decay: float = 0.999
    checkpoint_every: int = 1000

    def optimizer(self) -> optax.GradientTransformation:
        def rate(step: Int[Array, ""]) -> Scalar:
            rising = (step + 1) / max(self.warmup_steps, 1)
            falling = (self.train_steps - step) / max(self.train_steps - self.warmup_steps, 1)
            return self.learning_rate * jnp.minimum(
                rising, falling if self.linear_decay else 1
            ).clip(max=1)

        return optax.chain(optax.clip_by_global_norm(self.clip_norm), optax.adam(rate))


class State(NamedTuple):
    weights: PyTree
    ema: PyTree
    optimizer: optax.OptState


def train(
    network: nn.Module,
    example: Arguments,
    loss: Loss,
    batches: Batches,
    recipe: Recipe,
    *,
    seed: int,
    directory: Path,
    name: str,
    preview: Callable[[PyTree], np.ndarray] | None = None,
) -> PyTree:
    """Trains a network that takes arguments like `example`, and returns the EMA weights.

    It resumes from `directory`. Each step depends only on the seed and its number, so a resumed
    run equals an unbroken one.
    `preview(ema)` makes a picture for TensorBoard at each checkpoint.
    """
    init_key, key = jax.random.split(jax.random.key(seed))
    initialise = partial(_initialise, network, example, recipe, init_key)
    update = jax.jit(partial(_update, network, loss, recipe), donate_argnums=0)
    everywhere, split, size = on_every_device(), split_over_devices(), recipe.batch_size

    with open_checkpoints(directory / "checkpoints") as checkpoints:
        done = saved = checkpoints.step
        if done == recipe.train_steps:
            return trained_weights(network, example, directory)
        if done:
            state = State(**checkpoints.restore(jax.eval_shape(initialise)._asdict(), everywhere))
        else:
            # Run once, so optimising it would take longer than it saves.
            quickly = {"xla_backend_optimization_level": 0}
            state = jax.jit(initialise, out_shardings=everywhere, compiler_options=quickly)()
        with (
            # Batches are made while a step runs, and NumPy's idle threads would spin on its cores.
            threadpool_limits(1, "blas"),
            TrainingLog(directory, done) as log,
            progress_bar(name, "steps", recipe.train_steps, done) as bar,
        ):
            for step in range(done + 1, recipe.train_steps + 1):
                batch = jax.device_put(batches((step - 1) * size, step * size), split)
                state, metrics = update(state, key, step, batch)
                log.add(metrics)
                bar.update()
                saving = step % recipe.checkpoint_every == 0 or step == recipe.train_steps
                if saving or step % _LOG_EVERY == 0:
                    means = log.take_means()
                    if not np.isfinite(list(means.values())).all():
                        raise _diverged(name, step, saved, directory)
                    log.scalars(step, means)
                    bar.set_postfix(loss=means["loss"], refresh=False)
                if saving:
                    log.save(step, preview(state.ema) if preview else None)
                    checkpoints.save(saved := step, state._asdict())
    return state.ema


def steps_done(directory: Path) -> int:
    with open_checkpoints(directory / "checkpoints") as checkpoints:
        return checkpoints.step


def trained_weights(network: nn.Module, example: Arguments, directory: Path) -> PyTree:
    """Returns the EMA weights of the newest checkpoint that `train` left in `directory`."""
    like = jax.eval_shape(network.init, jax.random.key(0), *example)
    with open_checkpoints(directory / "checkpoints", read_only=True) as checkpoints:
        return checkpoints.restore({"ema": like}, on_every_device())["ema"]


def _initialise(network: nn.Module, example: Arguments, recipe: Recipe, key: PRNGKeyArray) -> State:
    weights = network.init(key, *example)
    return State(weights, weights, recipe.optimizer().init(weights))


def _update(
    network: nn.Module,
    loss: Loss,
    recipe: Recipe,
    state: State,
    key: PRNGKeyArray,
    step: Int[Array, ""],
    batch: tuple[Array, ...],
) -> tuple[State, dict[str, Scalar]]:
    loss_key, dropout_key = jax.random.split(jax.random.fold_in(key, step))

    def objective(weights: PyTree) -> tuple[Scalar, dict[str, Scalar]]:
        apply = partial(network.apply, weights, rngs={"dropout": dropout_key})
        terms = loss(apply, loss_key, *batch)
        return optax.tree.sum(terms), terms

    (total, terms), gradient = jax.value_and_grad(objective, has_aux=True)(state.weights)
    updates, optimizer = recipe.optimizer().update(gradient, state.optimizer)
    weights = optax.apply_updates(state.weights, updates)
    # The decay warms up, or a short run's average would still be mostly the initial weights.
    decay = jnp.minimum(recipe.ema_decay, step / (step + 9))
    ema = optax.incremental_update(weights, state.ema, 1 - decay)
    metrics = terms | {"loss": total, "gradient_norm": optax.tree.norm(gradient)}
    return State(weights, ema, optimizer), metrics


def _diverged(name: str, step: int, saved: int, directory: Path) -> UserError:
    kept = f"The last good checkpoint, of step {saved}, is kept in {directory}." if saved else ""
    return UserError(
        f"The {name} loss or its gradient was not finite by step {step}, so training stopped. "
        f"Lower {name}.learning_rate, or check the scale of the data. {kept}".strip()
    )
