"""What a saved sampler knows its flow by: a few outputs, at conditions that are no user's rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, Shaped

from mmjax.fields import Field
from mmjax.pretrained.user import UserFlow, same_outputs


class Fingerprint(NamedTuple):
    """The flow's `outputs` at fixed points, given the two rows of `cond`."""

    cond: PyTree | None
    outputs: list[float]

    @classmethod
    def of(cls, velocity: Field, shape: tuple[int, ...], conditions: PyTree) -> "Fingerprint":
        cond = jax.tree.map(_low_and_high, conditions)
        return cls(cond, _outputs(velocity, shape, cond))

    def matches(self, velocity: Field, shape: tuple[int, ...]) -> bool:
        return same_outputs(_outputs(velocity, shape, self.cond), self.outputs)


def _outputs(velocity: Field, shape: tuple[int, ...], cond: PyTree | None) -> list[float]:
    # A flow need not be finite at conditions that are not in its data.
    return UserFlow("the caller", velocity).probe(shape, cond, must_be_finite=False)


def _low_and_high(rows: Shaped[jax.Array, "count *shape"]) -> Shaped[np.ndarray, "2 *shape"]:
    """Returns the mean of each column's lower half and upper half, or quartiles of integers."""
    ordered, count = np.sort(np.asarray(rows), axis=0), len(rows)
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return ordered[[count // 4, 3 * count // 4]]
    halves = ordered[: (count + 1) // 2], ordered[count // 2 :]
    return np.stack([half.mean(axis=0, dtype=float) for half in halves]).astype(rows.dtype)
