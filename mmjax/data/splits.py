"""Training, validation and test splits that don't depend on any seed.

An example that occurs more than once must not lie on both sides of a split.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Shaped

from mmjax.data.dataset import Dataset, Source, Subset, concatenate, in_batches
from mmjax.errors import look_up

VALIDATION_FRACTION = 0.15
_TEST_FRACTION = 0.2
MAX_VALIDATION = 5_000
_MAX_TEST = 10_000
# A value with more than this fraction of the data is a point mass, which every split must have.
_POINT_MASS = 0.05
# Larger examples are never equal by chance.
_MOST_COLUMNS = 64
# Columns are seldom independent, so chance need explain only this fraction of an example's repeats.
_EXPLAINED = 0.05


class Splits(NamedTuple):
    train: Subset
    validation: Subset
    test: Subset


def split_source(source: Source, validation_fraction: float = VALIDATION_FRACTION) -> Splits:
    """Holds out a test split unless the source has one, then a validation split from the rest.

    An example and its repeats stay in one split.
    """
    first = first_occurrences(source.train.examples)
    order = shuffled(first)
    if source.test is None:
        held, order = hold_out(order, first, min(round(_TEST_FRACTION * len(order)), _MAX_TEST))
        test = Subset(source.train, held)
    else:
        test = Subset.whole(source.test)
    wanted = min(round(validation_fraction * len(order)), MAX_VALIDATION)
    held, order = hold_out(order, first, wanted)
    return Splits(Subset(source.train, order), Subset(source.train, held), test)


def load_split(
    source: Source, split: str | None, validation_fraction: float = VALIDATION_FRACTION
) -> Dataset:
    """Reads the named split, or with `split=None` all examples in the source's order."""
    if split is None:
        return concatenate([part for part in (source.train, source.test) if part])
    return look_up(split_source(source, validation_fraction)._asdict(), split, "split").load()


def first_occurrences(examples: Shaped[np.ndarray, "count *shape"]) -> Int[np.ndarray, " count"]:
    """Returns, for each example, the index of the first one that it is a copy of, or its own.

    In discrete data, such as a few flags, equal examples are independent draws and not copies.
    """
    batches = in_batches(examples) if len(examples) else ()
    hashes = (int.from_bytes(hashlib.sha256(x.tobytes()).digest()[:8]) for b in batches for x in b)
    digests = np.fromiter(hashes, np.uint64, len(examples))
    if np.diff(np.sort(digests)).all():
        return np.arange(len(examples))
    _, first, group, counts = np.unique(
        digests, return_index=True, return_inverse=True, return_counts=True
    )
    independent = counts > max(_POINT_MASS * len(group), 2)
    if examples[0].size <= _MOST_COLUMNS:
        independent |= _equal_by_chance(examples.reshape(len(examples), -1), first, counts)
    return np.where(independent[group], np.arange(len(group)), first[group])


def _equal_by_chance(
    rows: Shaped[np.ndarray, "count columns"],
    distinct: Int[np.ndarray, " distinct"],
    counts: Int[np.ndarray, " distinct"],
) -> Bool[np.ndarray, " distinct"]:
    """Whether columns that were drawn independently would often give each distinct row."""
    expected = np.full(len(distinct), float(len(rows)))
    for column in rows.T:
        _, value, frequencies = np.unique(column, return_inverse=True, return_counts=True)
        expected *= frequencies[value[distinct]] / len(rows)
    return expected >= _EXPLAINED * (counts - 1)


def shuffled(first: Int[np.ndarray, " count"]) -> Int[np.ndarray, " count"]:
    """Returns a fixed random order in which an example's repeats follow it."""
    # NumPy freezes the stream of RandomState, so the splits outlive its upgrades.
    places = np.argsort(np.random.RandomState(0).permutation(len(first)))
    return np.argsort(places[first], kind="stable")


def hold_out(
    order: Int[np.ndarray, " count"], first: Int[np.ndarray, " examples"], count: int
) -> list[Int[np.ndarray, " part"]]:
    """Splits a `shuffled` order after `count` examples, and any further repeats of the last."""
    if count:
        count += int(np.sum(first[order[count:]] == first[order[count - 1]]))
    return np.split(order, [count])
