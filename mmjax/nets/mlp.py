"""A residual MLP for vectors, and for images small enough to treat as vectors."""

import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from mmjax.fields import Batch, Classes
from mmjax.nets.blocks import Times, class_embedding, dropout, sinusoids

type Conditions = Classes | Float[Array, "batch conditions"]


class MLP(nn.Module):
    """Maps a time and a batch to an array of the batch's shape, through `depth` residual blocks.

    It takes each example's class if it has `classes`, or a row of numbers if it has `conditions`.
    """

    width: int = 128
    depth: int = 4
    dropout: float = 0.0
    classes: int = 0
    conditions: int = 0

    @nn.compact
    def __call__(self, t: Times, x: Batch, cond: Conditions | None = None) -> Batch:
        out = nn.Dense(2 * math.prod(x.shape[1:]), kernel_init=nn.initializers.zeros, name="out")
        # Much of a velocity or a score is a multiple of x. The gain lets that part bypass `width`.
        shift, gain = jnp.split(out(self.features(t, x, cond)), 2, axis=1)
        return shift.reshape(x.shape) + gain.reshape(x.shape) * x

    @nn.compact
    def features(
        self, t: Times, x: Batch, cond: Conditions | None = None
    ) -> Float[Array, "batch width"]:
        """Returns the activations that the last layer reads."""
        time = sinusoids(20 * t, 16, slowest=0.03)
        if self.conditions:
            given = jnp.zeros((len(x), self.conditions)) if cond is None else cond
            time = jnp.hstack([jnp.broadcast_to(time, (len(x), time.shape[1])), given])
        elif self.classes or cond is not None:
            label = class_embedding(cond, self.classes, 16)
            time = jnp.hstack(jnp.broadcast_arrays(time, label))
        h = nn.Dense(self.width, name="in")(x.reshape(len(x), -1))
        for index in range(self.depth):
            update = nn.LayerNorm(name=f"block_{index}_norm")(h)
            update = nn.Dense(self.width, name=f"block_{index}_in")(update)
            update = nn.silu(update + nn.Dense(self.width, name=f"block_{index}_time")(time))
            update = dropout(self, update, self.dropout)
            out = nn.Dense(self.width, kernel_init=nn.initializers.zeros, name=f"block_{index}_out")
            h += out(update)
        return nn.LayerNorm(name="norm_out")(h)
