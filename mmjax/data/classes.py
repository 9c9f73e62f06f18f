"""A data set's labels, as the class numbers that networks take."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from mmjax.data.dataset import Subset
from mmjax.errors import UserError


class ClassList(NamedTuple):
    """The labels of the training data in order, and how many examples have each."""

    labels: list[Any]
    counts: list[int]

    @classmethod
    def of(cls, data: Subset) -> "ClassList":
        return cls(*(part.tolist() for part in np.unique(_labels(data), return_counts=True)))

    def numbers(self, data: Subset) -> Int[np.ndarray, " count"]:
        """Returns the class of each example."""
        labels = _labels(data)
        if len(unknown := np.setdiff1d(labels, self.labels)):
            raise UserError(f"No training example has the label {unknown[0]}.")
        return np.searchsorted(self.labels, labels).astype(np.int32)

    def population(self) -> Int[np.ndarray, " count"]:
        """Returns each class as often as the training data has it."""
        return np.repeat(np.arange(len(self.labels), dtype=np.int32), self.counts)


def _labels(data: Subset) -> Int[np.ndarray, " count"]:
    labels = data.dataset.labels
    if labels is None or labels.ndim != 1:
        raise UserError("Classes need one label for each example, and the data has none.")
    return labels[data.indices]
