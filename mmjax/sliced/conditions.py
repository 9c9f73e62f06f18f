"""Conditions of any structure, as a class and a short row of values for each example."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mmjax.fields import are_classes
from mmjax.metrics.components import leading_axes
from mmjax.metrics.scaling import Scaling, fit_scaling

Matrix = Float[Array | np.ndarray, "rows columns"]

# More classes than this get random codes of that length, in place of one-hot ones.
_LONGEST_CLASS_CODE = 32
# Whole numbers that repeat less than this, on average, are counts or IDs and not classes.
_EXAMPLES_A_CLASS = 8
_MOST_VALUES = 16


class Encoded(NamedTuple):
    """Each example's place among the classes, and its continuous conditions, standardised."""

    classes: Int[Array | np.ndarray, " batch"]
    values: Float[Array | np.ndarray, "batch values"]
    known: Array | np.ndarray


class Conditions(NamedTuple):
    """The first array of whole numbers in a pytree is the class, and all others are values.

    `labels` is empty if there are no classes, and `scaling` is None if there are no values.
    """

    labels: Int[Array | np.ndarray, " classes"]
    class_codes: Float[Array | np.ndarray, "classes code"]
    scaling: Scaling | None = None
    axes: Float[Array | np.ndarray, "numbers values"] | None = None

    def encode(self, cond: PyTree, count: int) -> Encoded:
        labels, numbers = _split(cond, bool(len(self.labels)))
        classes, known = jnp.zeros(count, int), jnp.ones(count, bool)
        if labels is not None:
            classes = jnp.searchsorted(self.labels, labels).clip(max=len(self.labels) - 1)
            known = jnp.asarray(self.labels)[classes] == labels
        if numbers is None or self.scaling is None or self.axes is None:
            return Encoded(classes, jnp.zeros((count, 0), jnp.float32), known)
        return Encoded(classes, product(self.scaling.encode(numbers), self.axes), known)

    def code(self, given: Encoded) -> Float[Array, "batch code"]:
        """About unit length. A sliced step projects it along with the example."""
        # Clipped, so that a condition beyond the data's is treated as one at its edge.
        values = jnp.clip(given.values, -2.5, 2.5) / max(given.values.shape[1], 1) ** 0.5
        return jnp.hstack([jnp.asarray(self.class_codes)[given.classes], values])


def fit_conditions(cond: PyTree) -> Conditions:
    given, numbers = _split(cond, has_classes=True)
    if given is not None and _EXAMPLES_A_CLASS * len(np.unique(given)) > len(given):
        given, numbers = _split(cond, has_classes=False)
    labels = np.zeros(0, np.int32) if given is None else np.unique(given)
    codes = np.eye(max(len(labels), 1), len(labels), dtype=np.float32)
    if len(labels) > _LONGEST_CLASS_CODE:
        codes = np.random.RandomState(0).randn(len(labels), _LONGEST_CLASS_CODE).astype(np.float32)
        codes /= np.linalg.norm(codes, axis=1, keepdims=True)
    if numbers is None:
        return Conditions(labels, codes)
    scaling = fit_scaling(np.asarray(numbers))
    rows = scaling.encode(np.asarray(numbers))
    if rows.shape[1] <= _MOST_VALUES:
        return Conditions(labels, codes, scaling, np.eye(rows.shape[1], dtype=np.float32))
    axes = leading_axes(rows, _MOST_VALUES)
    return Conditions(labels, codes, scaling, axes / max((rows @ axes).std(), 1e-6))


def _split(
    cond: PyTree, has_classes: bool
) -> tuple[Array | None, Float[Array, "batch numbers"] | None]:
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(cond)]
    first = next((n for n, leaf in enumerate(leaves) if has_classes and are_classes(leaf)), None)
    labels = None if first is None else leaves.pop(first)
    columns = [leaf.reshape(len(leaf), -1).astype(jnp.float32) for leaf in leaves]
    return labels, jnp.hstack(columns) if columns else None


def product(a: Matrix, b: Matrix) -> Array:
    """A TPU would otherwise multiply in bfloat16, whose steps are as large as a small move."""
    return jnp.matmul(a, b, precision="highest")
