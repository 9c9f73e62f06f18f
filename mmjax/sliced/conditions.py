"""Encodes conditions of any structure as a class index and a short vector for each example."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from mmjax.fields import are_classes
from mmjax.metrics.components import leading_axes
from mmjax.metrics.scaling import Scaling, fit_scaling

Matrix = Float[Array | np.ndarray, "rows columns"]

# With more classes than this, a class gets a random code of this length, not a one-hot code.
_MAX_CODE_LENGTH = 32
# Integers that repeat less often than this, on average, are counts or IDs and not classes.
_MIN_EXAMPLES_PER_CLASS = 8
_MAX_VALUES = 16


class Encoded(NamedTuple):
    """The conditions of a batch.

    Attributes:
        classes: Each example's class index.
        values: Each example's continuous conditions, standardised.
        known: [batch], whether the example's class occurs in the data.
    """

    classes: Int[Array | np.ndarray, " batch"]
    values: Float[Array | np.ndarray, "batch values"]
    known: Array | np.ndarray


class Conditions(NamedTuple):
    """An encoder of conditions. The first integer array is the class, and the rest are values.

    Attributes:
        labels: The sorted class labels. Empty if there are no classes.
        class_codes: A vector of unit length for each class.
        scaling: Standardises the values. None if there are no values.
        axes: Projects the standardised values to at most 16 dimensions.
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
        """Returns a vector of about unit length, which a sliced step projects with the example."""
        # Clipped, so that a condition outside the data's range acts like one at its edge.
        values = jnp.clip(given.values, -2.5, 2.5) / max(given.values.shape[1], 1) ** 0.5
        return jnp.hstack([jnp.asarray(self.class_codes)[given.classes], values])


def fit_conditions(cond: PyTree) -> Conditions:
    given, numbers = _split(cond, has_classes=True)
    if given is not None and _MIN_EXAMPLES_PER_CLASS * len(np.unique(given)) > len(given):
        given, numbers = _split(cond, has_classes=False)
    labels = np.zeros(0, np.int32) if given is None else np.unique(given)
    codes = np.eye(max(len(labels), 1), len(labels), dtype=np.float32)
    if len(labels) > _MAX_CODE_LENGTH:
        codes = np.random.RandomState(0).randn(len(labels), _MAX_CODE_LENGTH).astype(np.float32)
        codes /= np.linalg.norm(codes, axis=1, keepdims=True)
    if numbers is None:
        return Conditions(labels, codes)
    scaling = fit_scaling(np.asarray(numbers))
    rows = scaling.encode(np.asarray(numbers))
    if rows.shape[1] <= _MAX_VALUES:
        return Conditions(labels, codes, scaling, np.eye(rows.shape[1], dtype=np.float32))
    axes = leading_axes(rows, _MAX_VALUES)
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
    """a @ b at full precision. On a TPU, bfloat16's rounding is as large as a small move."""
    return jnp.matmul(a, b, precision="highest")
