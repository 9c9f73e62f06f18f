"""Conditions as users give them, for one sample or for each, turned into a row for each sample."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from mmjax.errors import UserError


def batch_conditions(cond: PyTree, count: int, like: PyTree | None) -> PyTree:
    """Returns `count` rows of conditions, and repeats any array that is given for one sample.

    `like` is any batch of the conditions that the flow takes, or None if their shapes are unknown.
    """
    # Such as PyTorch's tensors.
    cond = jax.tree.map(lambda leaf: np.asarray(leaf) if _is_other_array(leaf) else leaf, cond)
    if like is None:
        return jax.tree.map(
            lambda leaf: _broadcast(leaf, count) if eqx.is_array(leaf) else leaf,
            np.asarray(cond) if np.isscalar(cond) else cond,
        )
    try:
        # Follow the structure of `like`, so that a list of numbers is read as an array.
        arrays = jax.tree.map(
            lambda _, leaf: leaf if eqx.is_array(leaf) else jnp.asarray(leaf), like, cond
        )
    except (ValueError, TypeError):
        raise UserError(
            f"cond= must be numbers, shaped as {describe_conditions(like)}, not {cond!r:.200}."
        ) from None
    return jax.tree.map(lambda leaf, rows: _broadcast_like(leaf, count, rows), arrays, like)


def describe_conditions(conditions: PyTree) -> str:
    """Returns the structure and shapes of a batch, such as {age: float32[count, 2]}."""
    shapes = jax.tree.map(
        lambda rows: f"{rows.dtype}[{', '.join(['count', *map(str, rows.shape[1:])])}]", conditions
    )
    return str(shapes).replace("'", "")


def _is_other_array(leaf: object) -> bool:
    return hasattr(leaf, "__dlpack__") and not eqx.is_array(leaf)


def _broadcast_like(leaf: Array, count: int, like: Array) -> ArrayLike:
    one = like.shape[1:]
    if leaf.shape not in (one, (1, *one), (count, *one)):
        raise UserError(
            f"cond= has an array of shape {leaf.shape}. Give one condition for all samples, of "
            f"shape {one}, or one for each, of shape {(count, *one)}."
        )
    if jnp.issubdtype(leaf.dtype, jnp.floating) != jnp.issubdtype(like.dtype, jnp.floating):
        needs_ints = not jnp.issubdtype(like.dtype, jnp.floating)
        if needs_ints and (isinstance(leaf, jax.core.Tracer) or np.any(np.asarray(leaf) % 1)):
            raise UserError(f"cond= has {leaf.dtype} values where the flow takes {like.dtype}.")
        leaf = leaf.astype(like.dtype)
    return leaf if leaf.shape == (count, *one) else jnp.broadcast_to(leaf, (count, *one))


def _broadcast(leaf: Array, count: int) -> ArrayLike:
    if leaf.shape[:1] == (count,):
        return leaf
    if leaf.shape[:1] not in [(), (1,)]:
        raise UserError(
            f"cond= has an array of shape {leaf.shape}, but there are {count} samples. Give a row "
            "for each, or give one condition for all as a single row: cond[None]."
        )
    return jnp.broadcast_to(leaf, (count, *leaf.shape[1:]))
