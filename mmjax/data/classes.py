"""A data set's labels, and the class indices that networks take."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmjax.data.dataset import Subset
from mmjax.errors import UserError


class ClassList(NamedTuple):
    """The sorted labels of the training data, and the number of examples with each label."""

    labels: list[Any]
    counts: list[int]

    @classmethod
    def of(cls, data: Subset) -> "ClassList":
        return cls(*(part.tolist() for part in np.unique(_labels(data), return_counts=True)))

    def names(self, label_names: Sequence[str]) -> list[str]:
        return [name_of(label, label_names) for label in self.labels]

    def indices(self, data: Subset) -> Int[np.ndarray, " count"]:
        """Returns the class index of each example."""
        labels = _labels(data)
        if len(unknown := np.setdiff1d(labels, self.labels)):
            raise UserError(f"No training example has the label {unknown[0]}.")
        return np.searchsorted(self.labels, labels).astype(np.int32)

    def population(self) -> Int[np.ndarray, " count"]:
        """Returns each class index, repeated as often as the class occurs in the training data."""
        return np.repeat(np.arange(len(self.labels), dtype=np.int32), self.counts)


def name_of(label: Any, label_names: Sequence[str]) -> str:
    """Returns a label's name. The labels of an image folder are indices into `label_names`."""
    return label_names[label] if label_names else str(label)


def by_name(labels: Sequence[Any], label_names: Sequence[str]) -> dict[str, Any]:
    """Maps names to labels. A folder's class index is also a name, unless folders are numbered."""
    named = {name_of(label, label_names): label for label in labels}
    return ({} if any(map(str.isdigit, named)) else {str(each): each for each in labels}) | named


def are_indices(names: Sequence[str]) -> bool:
    """Whether the class names are just the indices 0, 1, 2, ..., which don't identify classes."""
    return list(names) == [str(n) for n in range(len(names))]


def check_spellings(names: Sequence[str]) -> None:
    """Refuses distinct `names` that may be one class, such as Birch and birch, or 1 and 1.0."""
    seen: dict[str | Decimal, str] = {}
    for name in names:
        visible = "".join(c for c in name if unicodedata.category(c) != "Cf")
        plain = " ".join(unicodedata.normalize("NFKC", visible).casefold().split()).rstrip(".,;")
        is_number = re.fullmatch(r"[-+]?\d+(\.\d*)?", plain)
        if (other := seen.setdefault(Decimal(plain) if is_number else plain, name)) != name:
            raise UserError(
                f"the labels {other!r} and {name!r} may be one class. Spell them the same if they "
                "are, and otherwise give them names that differ more."
            )


def category_indices(
    texts: Sequence[str], known: Sequence[str]
) -> tuple[Float[np.ndarray, " texts"], tuple[str, ...]]:
    """Returns each text's index, or NaN for "", and the `known` names followed by any new ones."""
    names = (*known, *sorted(set(texts) - {"", *known}))
    check_spellings(names)
    index_of = {name: index for index, name in enumerate(names)}
    return np.array([index_of.get(text, np.nan) for text in texts], float), names


def _labels(data: Subset) -> Int[np.ndarray, " count"]:
    labels = data.dataset.labels
    if labels is None or labels.ndim != 1:
        raise UserError("Classes need one label for each example, and the data has none.")
    return labels[data.indices]
