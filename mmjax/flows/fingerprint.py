"""A flow's fingerprint: a few of its outputs, which identify it where its weights can't be seen."""

import math
from collections.abc import Iterable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree, Shaped

from mmjax.errors import UserError
from mmjax.fields import Batch, Field, Time, bind

# Dense at the ends, where users clamp and edit their velocities.
_TIMES = (0, 0.001, 0.01, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.97, 0.99, 0.999, 1)


def fingerprint(
    velocity: Field, shape: tuple[int, ...], cond: PyTree | None, must_be_finite: bool = True
) -> list[float]:
    """Returns fixed projections of the velocity at two fixed points, given the ends of `cond`."""
    random = np.random.RandomState(0)
    x = jnp.asarray(random.standard_normal((2, *shape)), jnp.float32)
    directions = random.standard_normal((math.prod(shape), 4)) / math.sqrt(math.prod(shape))
    field = bind(velocity, jax.tree.map(lambda rows: rows[np.array([0, -1])], cond))
    try:
        with jax.default_matmul_precision("highest"):
            values = np.array([_call(field, t, x) for t in jnp.asarray(_TIMES)])
    except Exception as error:
        raise UserError(
            "The velocity must be JAX-traceable and take a batch of the data's shape, "
            f"{shape}, but gave {error!r:.300}."
        ) from error
    # t = 0 or t = 1 may be singular, which is fine for solvers that never evaluate it there.
    if must_be_finite and not np.isfinite(values[1:-1]).all():
        raise UserError("The velocity is NaN or infinite on Gaussian noise.")
    values[~np.isfinite(values)] = 0
    return (values.reshape(-1, len(directions)) @ directions).ravel().tolist()


def same_fingerprint(first: list[float], second: list[float]) -> bool:
    """Whether two fingerprints differ by no more than another machine's rounding."""
    a, b = np.reshape([first, second], (2, len(_TIMES), -1))
    return bool(np.all(np.linalg.norm(a - b, axis=1) <= 5e-5 * np.linalg.norm(a, axis=1)))


def matching_fingerprint(new: list[float], earlier: Iterable[list[float] | None]) -> list[float]:
    """Returns an earlier fingerprint of the same flow, so that its work is reused, or `new`."""
    return next((other for other in earlier if other and same_fingerprint(new, other)), new)


def typical_rows(rows: Shaped[jax.Array, "count *shape"]) -> Shaped[np.ndarray, "2 *shape"]:
    """Returns two conditions that reveal no example's: the means of each column's two halves.

    Whole numbers get their quartiles.
    """
    ordered, count = np.sort(np.asarray(rows), axis=0), len(rows)
    if not jnp.issubdtype(rows.dtype, jnp.floating):
        return ordered[[count // 4, 3 * count // 4]]
    halves = ordered[: (count + 1) // 2], ordered[count // 2 :]
    return np.stack([half.mean(axis=0, dtype=float) for half in halves]).astype(rows.dtype)


@eqx.filter_jit
def _call(field: Field, t: Time, x: Batch) -> Batch:
    return field(t, x)
