"""One training step, on any number of devices and microbatches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Int, PRNGKeyArray, PyTree

from mmjax.devices import on_each, padded_rows, round_up_to_devices, spread
from mmjax.fields import Arguments, Scalar
from mmjax.nets.precision import apply_in_bfloat16, has_bfloat16
from mmjax.training.batching import equal_batch_size

# `loss(network, key, *batch)` returns named terms, whose sum is minimised. It gets one example at a
# time, as a batch of size 1.
type Loss = Callable[..., dict[str, Scalar]]
type Metrics = dict[str, Scalar]
# The gradient and the loss terms, summed over the microbatches so far.
type Sums = tuple[PyTree, Metrics]


@dataclass(frozen=True)
class TrainConfig:
    """The optimiser's settings. `batch_size` is global: it is split over the devices."""

    train_steps: int
    batch_size: int
    learning_rate: float
    warmup_steps: int = 0
    linear_decay: bool = False
    clip_norm: float = 1.0
    ema_decay: float = 0.999
    checkpoint_every: int = 1000

    def optimizer(self) -> optax.GradientTransformation:
        def schedule(step: Int[Array, ""]) -> Scalar:
            warmup = (step + 1) / max(self.warmup_steps, 1)
            decay = (self.train_steps - step) / max(self.train_steps - self.warmup_steps, 1)
            factor = jnp.minimum(warmup, decay if self.linear_decay else 1)
            return self.learning_rate * factor.clip(max=1)

        return optax.chain(optax.clip_by_global_norm(self.clip_norm), optax.adam(schedule))


class State(NamedTuple):
    weights: PyTree
    ema: PyTree
    optimizer: optax.OptState


@dataclass(frozen=True, eq=False)
class Trainer:
    """Trains a network that takes arguments like `example`.

    `microbatch` is the most examples that one device holds at a time, or 0 for no limit. An
    example's noise and dropout depend only on the seed, the step and its index in the batch. So
    `microbatch` and the number of devices change only rounding.
    """

    network: nn.Module
    example: Arguments
    loss: Loss
    train_config: TrainConfig
    seed: int
    microbatch: int = 0
    mixed_precision: bool = False

    def abstract_state(self) -> State:
        return jax.eval_shape(self._initial_state)

    def initial_state(self) -> State:
        # This runs once, so optimising the program would take longer than it saves.
        no_opt = {"xla_backend_optimization_level": 0}
        replicated = on_each(jax.devices())
        return jax.jit(self._initial_state, out_shardings=replicated, compiler_options=no_opt)()

    def microbatches(self, batch: PyTree) -> list[PyTree]:
        """Cuts a batch into equal microbatches, each sharded over the devices."""
        size = self.microbatch_size
        starts = range(0, self.train_config.batch_size, size)
        return [spread(padded_rows(batch, start, start + size)) for start in starts]

    @property
    def microbatch_size(self) -> int:
        """The examples in one microbatch, over all devices."""
        size = self.train_config.batch_size
        limit = self.microbatch * jax.device_count() or size
        return round_up_to_devices(equal_batch_size(size, limit))

    def step(self, state: State, step: int, microbatches: list[PyTree]) -> tuple[State, Metrics]:
        """Takes step number `step`, from 1. `state` is donated, and can't be used again."""
        return self.update(state, step, self.gradient(state.weights, step, microbatches))

    def gradient(self, weights: PyTree, step: int, microbatches: list[PyTree]) -> Sums:
        # A loop on the host: on a CPU, a convolution's gradient is many times slower in a scan.
        sums = self.add_gradient(None, weights, step, 0, microbatches[0])
        for number, batch in enumerate(microbatches[1:], 1):
            sums = self.add_gradient(sums, weights, step, number * self.microbatch_size, batch)
        return sums

    @partial(jax.jit, static_argnums=0, donate_argnums=1)
    def add_gradient(
        self,
        sums: Sums | None,
        weights: PyTree,
        step: Int[ArrayLike, ""],
        start: Int[ArrayLike, ""],
        batch: PyTree,
    ) -> Sums:
        rows, size = start + jnp.arange(self.microbatch_size), self.train_config.batch_size
        key = jax.random.fold_in(self._keys[1], step)
        mixed = self.mixed_precision and has_bfloat16()
        apply = partial(apply_in_bfloat16, self.network) if mixed else self.network.apply

        def of_example(weights: PyTree, row: ArrayLike, example: PyTree) -> Metrics:
            loss_key, dropout_key = jax.random.split(jax.random.fold_in(key, row))
            network = partial(apply, weights, rngs={"dropout": dropout_key})
            return self.loss(network, loss_key, *jax.tree.map(lambda a: a[None], example))

        def objective(weights: PyTree) -> tuple[Scalar, Metrics]:
            each = jax.vmap(partial(of_example, weights))(rows, batch)
            terms = {name: jnp.sum(term, where=rows < size) / size for name, term in each.items()}
            return optax.tree.sum(terms), terms

        found = jax.grad(objective, has_aux=True)(weights)
        found = jax.lax.with_sharding_constraint(found, on_each(jax.devices()))
        return found if sums is None else optax.tree.add(sums, found)

    @partial(jax.jit, static_argnums=0, donate_argnums=1)
    def update(self, state: State, step: Int[ArrayLike, ""], sums: Sums) -> tuple[State, Metrics]:
        gradient, terms = sums
        updates, optimizer = self.train_config.optimizer().update(gradient, state.optimizer)
        weights = optax.apply_updates(state.weights, updates)
        # The decay warms up, or a short run's average would still be mostly the initial weights.
        decay = jnp.minimum(self.train_config.ema_decay, step / (step + 9))
        ema = optax.incremental_update(weights, state.ema, 1 - decay)
        totals = {"loss": optax.tree.sum(terms), "gradient_norm": optax.tree.norm(gradient)}
        return State(weights, ema, optimizer), terms | totals

    @property
    def _keys(self) -> PRNGKeyArray:
        return jax.random.split(jax.random.key(self.seed))

    def _initial_state(self) -> State:
        weights = self.network.init(self._keys[0], *self.example)
        return State(weights, weights, self.train_config.optimizer().init(weights))
