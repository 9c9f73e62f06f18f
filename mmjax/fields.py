"""The two callables that everything is built on: `velocity(t, x)` and `corrector(t, x)`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from mmjax.errors import UserError

type Batch = Float[Array, "batch *shape"]
type BatchLike = Float[ArrayLike, "batch *shape"]
type Time = Float[Array, ""]
type BatchTimes = Float[Array, " batch"]
type Scalar = Float[Array, ""]

# `(t, x)` or `(t, x, cond)` to an array of x's shape: a velocity, or a corrector's displacement.
type Field = Callable[..., Batch]
# Nested dicts whose values are arrays or JSON values, as a file holds them.
type Params = dict[str, Any]
type Arguments = tuple[ArrayLike, ...]

# Each example's class, from 0. A conditional flow of ours reads NO_CLASS as "any".
type Classes = Int[Array, " batch"]
NO_CLASS = -1

# The transposes of a batch of images from [batch, channels, height, width], and back.
TO_CHANNELS_LAST, TO_CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def field_arguments(shape: tuple[int, ...]) -> Arguments:
    """Returns a `(t, x)` to initialise a network with, for examples of `shape`."""
    return np.zeros((), np.float32), np.zeros((1, *shape), np.float32)


def are_classes(cond: PyTree) -> bool:
    """Whether conditions are one whole number for each example."""
    array = isinstance(cond, np.ndarray | jax.Array)
    return array and cond.ndim == 1 and jnp.issubdtype(cond.dtype, jnp.integer)


def as_state(x: BatchLike) -> Batch:
    """Returns `x` in float32 or wider: a small correction is lost in half precision."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise UserError(
            f"Expected floating-point values in the flow's own space, but got {x.dtype}. "
            "For uint8 images and a flow trained by mmjax, pass images / 127.5 - 1."
        )
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def hashable(field: Field) -> Field:
    """jit keys on the callable, and some, such as a bound Linen module, cannot be keys.

    Those get a new wrapper, which is compiled anew, so long work should ask only once.
    """
    try:
        hash(tuple(leaf for leaf in jax.tree.leaves(field) if callable(leaf)))
    except TypeError:
        return functools.partial(field)
    return field


def bind(field: Field, cond: PyTree | None) -> Field:
    """Returns `field` as a pytree function of `(t, x)` that keeps x's shape and dtype."""
    return Partial(_evaluate, hashable(field), () if cond is None else (cond,))


def _evaluate(field: Field, conditions: tuple[PyTree, ...], t: Time, x: Batch) -> Batch:
    value = jnp.asarray(field(t, x, *conditions), x.dtype)
    if value.shape != x.shape:
        raise UserError(
            f"A velocity or corrector must return the shape of its input, {x.shape}, "
            f"but one returned {value.shape}."
        )
    return value


def ignoring_cond(field: Field) -> Field:
    """Lets a field that has no conditions serve beside ones that have."""
    return Partial(_without_conditions, bind(field, None))


def _without_conditions(field: Field, t: Time, x: Batch, cond: PyTree | None = None) -> Batch:
    return field(t, x)


def precise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a TPU from multiplying in bfloat16, whose steps are as large as a small correction."""

    def at_high_precision(*arguments: Any) -> Any:
        with jax.default_matmul_precision("high"):
            return function(*arguments)

    return at_high_precision


def transposed(field: Field, axes: tuple[int, ...]) -> Field:
    """Returns `field` for batches that it takes once they are transposed by `axes`."""

    def call(field: Field, t: Time, x: Batch, *cond: PyTree) -> Batch:
        return field(t, x.transpose(axes), *cond).transpose(np.argsort(axes).tolist())

    return Partial(call, field)


def per_example[Values: (jax.Array, np.ndarray)](values: Values, x: BatchLike) -> Values:
    """Reshapes one number an example so that it broadcasts against `x`."""
    return values.reshape(-1, *[1] * (np.ndim(x) - 1))
