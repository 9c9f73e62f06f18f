"""Examples in their users' units, and views of them that need not fit in memory."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float32, Int, UInt8

from mmjax.data.mapped import take_rows

Examples: TypeAlias = (
    UInt8[np.ndarray, "count height width channels"] | Float32[np.ndarray, "count features"]
)

_BATCH_BYTES = 16 * 2**20


class Dataset(NamedTuple):
    """uint8 NHWC images or float32 rows, and a class for each where the source has classes."""

    examples: Examples
    labels: Int[np.ndarray, " count"] | None = None


class Source(NamedTuple):
    """What a reader finds: the data, its makers' test split, and names for columns and labels."""

    train: Dataset
    test: Dataset | None = None
    columns: tuple[str, ...] = ()
    label_names: tuple[str, ...] = ()

    @classmethod
    def cut(cls, whole: Dataset, training: int) -> "Source":
        """Takes any examples after the first `training` as the test split. It may lack labels."""

        def part(rows: slice) -> Dataset:
            labels = None if whole.labels is None else whole.labels[rows]
            return Dataset(
                whole.examples[rows], None if labels is None or not len(labels) else labels
            )

        tested = len(whole.examples) > training
        return cls(part(slice(training)), part(slice(training, None)) if tested else None)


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


def concatenate(datasets: list[Dataset]) -> Dataset:
    labels = [dataset.labels for dataset in datasets if dataset.labels is not None]
    return Dataset(
        np.concatenate([dataset.examples for dataset in datasets]),
        np.concatenate(labels) if len(labels) == len(datasets) else None,
    )
