"""Examples in a flow's space, with their conditions."""

from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float32, PyTree

from mmjax.data.splits import (
    MAX_VALIDATION,
    VALIDATION_FRACTION,
    first_occurrences,
    hold_out,
    shuffled,
)
from mmjax.errors import UserError
from mmjax.fields import BatchLike, as_state

# Of the data and of the validation examples. With fewer, nothing can be compared.
FEWEST = 16


class Examples(NamedTuple):
    x: Float32[np.ndarray, "count *shape"]
    cond: PyTree | None = None

    @classmethod
    def checked(cls, name: str, x: BatchLike, cond: PyTree | None = None) -> "Examples":
        x, cond = np.asarray(x), jax.tree.map(np.asarray, cond)
        as_state(x[:1] if x.ndim else x)
        if x.ndim < 2:
            raise UserError(f"{name} must be a batch, such as [count, features], not {x.shape}.")
        if any(part.shape[:1] != x.shape[:1] for part in jax.tree.leaves(cond)):
            raise UserError(
                f"Each array of the conditions needs a row for each of {name}'s {len(x)}."
            )
        if any(part.dtype.kind in "OSU" for part in jax.tree.leaves(cond)):
            raise UserError("Conditions must be arrays of numbers, as the velocity takes them.")
        if not all(np.isfinite(part).all() for part in jax.tree.leaves(cond)):
            raise UserError(f"The conditions of {name} hold NaN or infinite values.")
        return cls(x, cond)

    def split(self, count: int) -> tuple["Examples", "Examples"]:
        """Returns up to `count` examples to fit to, and others. Repeats stay on one side."""
        first = first_occurrences(self.x)
        wanted = min(round(VALIDATION_FRACTION * len(first)), MAX_VALIDATION)
        held, rest = hold_out(shuffled(first), first, wanted)
        return self.take(_at_most(rest, count)), self.take(held)

    def at_most(self, count: int) -> "Examples":
        """Returns a fixed random choice of `count` examples."""
        return self.take(_at_most(np.arange(len(self.x)), count))

    def unseen_in(self, other: "Examples") -> "Examples":
        """Returns the examples that are no repeats of `other`'s."""
        first = first_occurrences(np.concatenate([other.x, self.x]))
        return self.take(np.flatnonzero(first[len(other.x) :] >= len(other.x)))

    def take(self, rows: np.ndarray | slice) -> "Examples":
        x, cond = jax.tree.map(itemgetter(rows), tuple(self))
        if not np.isfinite(x).all():
            raise UserError("The examples hold NaN or infinite values. Remove those first.")
        return Examples(x.astype(np.float32, copy=False), cond)

    @property
    def repeats(self) -> float:
        """How often an example occurs, on average."""
        return len(self.x) / len(np.unique(first_occurrences(self.x)))


def _at_most(rows: np.ndarray, count: int) -> np.ndarray:
    return np.random.RandomState(0).permutation(rows)[:count]
