"""The source distribution: Gaussian noise or given points, and the samples' conditions."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Key, PRNGKeyArray, PyTree

from mmjax.errors import UserError
from mmjax.fields import NO_CLASS, Batch, BatchLike, are_classes, as_state
from mmjax.flows.conditions import batch_conditions, describe_conditions
from mmjax.randomness import sample_keys, source_noise


class Start(NamedTuple):
    """A batch at t = 0, with each sample's key and conditions."""

    x: Batch
    keys: Key[Array, " batch"]
    cond: PyTree | None


class SourceDistribution(eqx.Module):
    """Optional points that samples start from in place of noise, and optional conditions.

    Samples take consecutive rows, from an offset that the key picks, so no row repeats until all
    rows have been used. Points and conditions of equal length stay paired. An array with zero rows
    stands for data that was not saved, which the caller must then supply.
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

        if shuffle and points is None and _only_classes(conditions):
            # Sorted, so that the result reveals only the class frequencies of the data.
            conditions = jax.tree.map(np.sort, conditions)
        self.points = None if points is None else as_state(shuffled(points))
        self.conditions = jax.tree.map(shuffled, conditions)

    @eqx.filter_jit
    def start(
        self,
        key: PRNGKeyArray,
        indices: Int[ArrayLike, " batch"],
        shape: tuple[int, ...],
        draw_cond: bool = True,
    ) -> Start:
        if _not_saved(self.points):
            raise UserError(
                "This sampler starts from given points, and was saved without them. Pass yours, "
                "with sampler.from_noise(points, key), or save it with with_data=True."
            )
        if draw_cond and _not_saved(self.conditions):
            raise UserError(
                "This sampler was saved without its conditions. Pass cond=, as "
                f"{describe_conditions(self.conditions)} or for one sample, "
                "or save it with with_data=True."
            )
        keys, points = sample_keys(key, indices), _take_rows(self.points, key, indices)
        x = source_noise(keys, shape) if points is None else points
        return Start(x, keys, _take_rows(self.conditions, key, indices) if draw_cond else None)

    def checked(self, cond: PyTree | None, count: int) -> PyTree:
        """Returns `count` rows like `conditions`. Refuses None, and a class out of range."""
        known = self.conditions
        if cond is None:
            raise UserError("This sampler is conditional, so given points need their cond=.")
        rows = batch_conditions(cond, count, known)
        if are_classes(known) and not _not_saved(known) and not isinstance(rows, jax.core.Tracer):
            first, last, asked = np.asarray(known).min(), np.asarray(known).max(), np.asarray(rows)
            if np.any((asked < min(int(first), NO_CLASS)) | (asked > last)):
                raise UserError(f"cond= must hold classes from {first} to {last}.")
        return rows

    def without_data(self) -> "SourceDistribution":
        """Returns a copy without the user's rows. It keeps at most the class frequencies."""
        points, conditions = jax.tree.map(lambda rows: rows[:0], (self.points, self.conditions))
        if _only_classes(self.conditions):
            conditions = SourceDistribution(None, self.conditions).conditions
        return SourceDistribution(points, conditions, shuffle=False)

    def cond(self, key: PRNGKeyArray, count: int) -> PyTree | None:
        """Returns the conditions of the first `count` samples."""
        return _take_rows(self.conditions, key, np.arange(count))


def _only_classes(conditions: PyTree) -> bool:
    """Whether the conditions are only classes. Integers that seldom repeat are not classes."""
    leaves = jax.tree.leaves(conditions)
    if len(leaves) != 1 or not are_classes(leaves[0]):
        return False
    return 2 * len(np.unique(leaves[0])) <= len(leaves[0])


def _not_saved(arrays: PyTree) -> bool:
    return any(len(rows) == 0 for rows in jax.tree.leaves(arrays))


def _take_rows(arrays: PyTree, key: PRNGKeyArray, indices: Int[ArrayLike, " batch"]) -> PyTree:
    def take(rows: Array) -> Array:
        return rows[(jax.random.randint(key, (), 0, len(rows)) + indices) % len(rows)]

    return jax.tree.map(take, arrays)
