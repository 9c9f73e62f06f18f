"""Data sets in the user's units, and subsets of them that need not fit in memory."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32, Int, UInt8

from mmjax.data.mapped import take_rows

type Examples = (
    UInt8[np.ndarray, "count height width channels"] | Float32[np.ndarray, "count *shape"]
)

_BATCH_BYTES = 16 * 2**20


class Dataset(NamedTuple):
    """Examples and their labels, as `load_data` returns them.

    Attributes:
        examples: uint8 images [count, height, width, channels], or float32 [count, *shape].
            In a table, an empty cell is NaN, and text is its index in the column's sorted texts.
        labels: [count], the class of each example. None if the source has no classes.

    Example:
        >>> examples, labels = mmjax.Dataset(data, labels=np.zeros(len(data), int))
        >>> examples.shape, labels.shape
        ((2000, 2), (2000,))
    """

    examples: Examples
    labels: Int[np.ndarray, " count"] | None = None

    @property
    def images(self) -> bool:
        """Whether the examples are images. Floats never are, whatever their shape."""
        return self.examples.dtype == np.uint8


class Source(NamedTuple):
    """What a reader returns: the data, any test split, and the names of columns and labels.

    If a table has columns of text, `categories` has the names that each column's cells index.
    """

    train: Dataset
    test: Dataset | None = None
    columns: tuple[str, ...] = ()
    label_names: tuple[str, ...] = ()
    categories: Sequence[Sequence[str]] = ()
    label_column: str = ""

    @classmethod
    def cut(cls, whole: Dataset, training: int) -> "Source":
        """Makes the examples after the first `training` a test split, which may lack labels."""

        def part(rows: slice) -> Dataset:
            labelled = whole.labels is not None and len(labels := whole.labels[rows])
            return Dataset(whole.examples[rows], labels if labelled else None)

        has_test = len(whole.examples) > training
        return cls(part(slice(training)), part(slice(training, None)) if has_test else None)


@dataclass(frozen=True)
class Subset:
    """Some rows of a data set, read only when they are asked for."""

    dataset: Dataset
    indices: Int[np.ndarray, " count"]

    @classmethod
    def whole(cls, dataset: Dataset) -> "Subset":
        return cls(dataset, np.arange(len(dataset.examples)))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, positions: slice | Int[np.ndarray, " batch"]) -> Examples:
        return take_rows(self.dataset.examples, self.indices[positions])

    @property
    def example_shape(self) -> tuple[int, ...]:
        return self.dataset.examples.shape[1:]

    def at_most(self, count: int) -> "Subset":
        """Returns a fixed random choice of `count` rows. Files are often sorted by class."""
        chosen = np.random.RandomState(1).permutation(len(self))[:count]
        return Subset(self.dataset, self.indices[np.sort(chosen)])

    def batches(self) -> Iterator[Examples]:
        size = max(1, _BATCH_BYTES // (8 * self.dataset.examples[0].size))
        return (self[start : start + size] for start in range(0, len(self), size))

    def load(self) -> Dataset:
        labels = self.dataset.labels
        return Dataset(self[:], None if labels is None else labels[self.indices])

    def digest(self) -> str:
        """A checksum of the examples, which doesn't depend on where or how they are stored."""
        checksum = hashlib.sha256(repr(self.example_shape).encode())
        for batch in self.batches():
            checksum.update(batch.tobytes())
        return checksum.hexdigest()


def in_batches(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the rows of an array, which may be memory-mapped, a few megabytes at a time."""
    return Subset.whole(Dataset(array)).batches()


def concatenate(datasets: list[Dataset]) -> Dataset:
    labels = [dataset.labels for dataset in datasets if dataset.labels is not None]
    return Dataset(
        np.concatenate([dataset.examples for dataset in datasets]),
        np.concatenate(labels) if len(labels) == len(datasets) else None,
    )
