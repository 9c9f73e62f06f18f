"""What samples start from: Gaussian noise or given points, and their conditions."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Key, PRNGKeyArray, PyTree

from mmjax.errors import UserError
from mmjax.fields import NO_CLASS, Batch, BatchLike, as_state
from mmjax.randomness import sample_keys, source_noise


class Start(NamedTuple):
    """A batch at t = 0, with each sample's key and conditions."""

    x: Batch
    keys: Key[Array, " batch"]
    cond: PyTree | None


class Origin(eqx.Module):
    """Rows to start from, in place of noise, and rows of conditions. Either may be absent.

    Samples take the rows in turn, from a place that the key picks, so no row comes twice before
    all have come. Points and conditions of one length stay paired.
    """

    points: Batch | None
    conditions: PyTree | None

    def __init__(
        self,
        points: BatchLike | None = None,
        conditions: PyTree | None = None,
        shuffle: bool = True,
    ) -> None:
        def shuffled(rows: ArrayLike) -> Array:
            order = np.random.RandomState(0).permutation(np.shape(rows)[0])
            return jnp.asarray(np.asarray(rows)[order] if shuffle else rows)

        self.points = None if points is None else as_state(shuffled(points))
        self.conditions = jax.tree.map(shuffled, conditions)

    @eqx.filter_jit
    def start(
        self, key: PRNGKeyArray, indices: Int[ArrayLike, " batch"], shape: tuple[int, ...]
    ) -> Start:
        keys, points = sample_keys(key, indices), _in_turn(self.points, key, indices)
        x = source_noise(keys, shape) if points is None else points
        return Start(x, keys, _in_turn(self.conditions, key, indices))

    def check(self, cond: PyTree | None) -> None:
        """Refuses a missing condition, and a class beyond those of its own rows."""
        known = self.conditions
        if known is not None and cond is None:
            raise UserError("This sampler is conditional, so given points need their cond=.")
        if are_classes(known) and not isinstance(cond, jax.core.Tracer):
            known, cond = np.asarray(known), np.asarray(cond)
            low, high = min(int(np.min(known)), NO_CLASS), int(np.max(known))
            if np.min(cond) < low or np.max(cond) > high:
                raise UserError(f"cond= must hold classes from {int(np.min(known))} to {high}.")

    def cond(self, key: PRNGKeyArray, count: int) -> PyTree | None:
        """Returns the conditions of the first `count` samples."""
        return _in_turn(self.conditions, key, np.arange(count))


def are_classes(cond: PyTree) -> bool:
    """Whether conditions are one whole number for each example."""
    array = isinstance(cond, np.ndarray | jax.Array)
    return array and cond.ndim == 1 and jnp.issubdtype(cond.dtype, jnp.integer)


def _in_turn(arrays: PyTree, key: PRNGKeyArray, indices: Int[ArrayLike, " batch"]) -> PyTree:
    def take(rows: Array) -> Array:
        return rows[(jax.random.randint(key, (), 0, len(rows)) + indices) % len(rows)]

    return jax.tree.map(take, arrays)
