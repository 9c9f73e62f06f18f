"""Keeps the weights with the lowest loss on held-out examples, so that a network can't overfit."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from mmjax.devices import on_each
from mmjax.fields import Scalar
from mmjax.training.step import Trainer


class Best(NamedTuple):
    weights: PyTree
    loss: Scalar


@dataclass(frozen=True, eq=False)
class Validation:
    """Measures the trainer's loss on `batch` every so many steps, always with the same noise."""

    trainer: Trainer
    batch: tuple[PyTree, ...]
    every: int

    def initial(self, weights: PyTree) -> Best:
        infinite = jax.device_put(jnp.float32(jnp.inf), on_each(jax.devices()))
        # A copy, since a training step deletes the arrays that it is given.
        return Best(jax.tree.map(jnp.copy, weights), infinite)

    def update(self, best: Best, weights: PyTree) -> tuple[Best, Scalar]:
        """Returns the better weights, and the loss of the new ones."""
        return _better(self.trainer, best, weights, self.batch)


@partial(jax.jit, static_argnums=0)
def _better(trainer: Trainer, best: Best, weights: PyTree, batch: PyTree) -> tuple[Best, Scalar]:
    terms = trainer.loss(partial(trainer.network.apply, weights), jax.random.key(0), *batch)
    loss = optax.tree.sum(terms)
    return jax.tree.map(partial(jnp.where, loss < best.loss), Best(weights, loss), best), loss
