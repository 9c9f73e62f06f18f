"""Conditions as users give them, brought to one row for each sample."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from mmjax.errors import UserError


def batch_conditions(cond: PyTree, count: int, like: PyTree | None) -> PyTree:
    """Returns `count` rows of conditions, repeating any array that is for one sample.

    `like` is any batch of the conditions that the flow takes, or None if those are not known.
    """
    if like is None:
        return jax.tree.map(
            lambda part: _batch_unknown(part, count) if eqx.is_array(part) else part,
            np.asarray(cond) if np.isscalar(cond) else cond,
        )
    try:
        # Read by the structure of `like`, so that a list of numbers stands for an array.
        arrays = jax.tree.map(
            lambda _, part: part if eqx.is_array(part) else jnp.asarray(part), like, cond
        )
    except (ValueError, TypeError):
        raise UserError(
            f"cond= must be numbers, shaped as {describe(like)}, not {cond!r:.200}."
        ) from None
    return jax.tree.map(lambda part, rows: _batch_like(part, count, rows), arrays, like)


def describe(conditions: PyTree) -> str:
    """Returns the structure and shapes of a batch, such as {age: float32[count, 2]}."""
    shapes = jax.tree.map(
        lambda rows: f"{rows.dtype}[{', '.join(['count', *map(str, rows.shape[1:])])}]", conditions
    )
    return str(shapes).replace("'", "")


def _batch_like(part: Array, count: int, like: Array) -> ArrayLike:
    one = like.shape[1:]
    if part.shape not in (one, (1, *one), (count, *one)):
        raise UserError(
            f"cond= has an array of shape {part.shape}. Give one condition for all samples, of "
            f"shape {one}, or one for each, of shape {(count, *one)}."
        )
    if jnp.issubdtype(part.dtype, jnp.floating) != jnp.issubdtype(like.dtype, jnp.floating):
        needs_whole = not jnp.issubdtype(like.dtype, jnp.floating)
        if needs_whole and (isinstance(part, jax.core.Tracer) or np.any(np.asarray(part) % 1)):
            raise UserError(f"cond= has {part.dtype} values where the flow takes {like.dtype}.")
        part = part.astype(like.dtype)
    return part if part.shape == (count, *one) else jnp.broadcast_to(part, (count, *one))


def _batch_unknown(part: Array, count: int) -> ArrayLike:
    if part.shape[:1] == (count,):
        return part
    if part.shape[:1] not in [(), (1,)]:
        raise UserError(
            f"cond= has an array of shape {part.shape}, but there are {count} samples. Give a row "
            "for each, or give one condition for all as a single row: cond[None]."
        )
    return jnp.broadcast_to(part, (count, *part.shape[1:]))
