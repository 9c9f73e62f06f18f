"""Training, validation and test splits that no seed changes."""

from typing import NamedTuple

import numpy as np

from mmjax.data.dataset import Dataset, Source, Subset, concatenate
from mmjax.errors import look_up

VALIDATION_FRACTION = 0.15
_TEST_FRACTION = 0.2
_MAX_VALIDATION = 5_000
_MAX_TEST = 10_000


class Splits(NamedTuple):
    train: Subset
    validation: Subset
    test: Subset


def split_source(source: Source, validation_fraction: float = VALIDATION_FRACTION) -> Splits:
    """Holds out a test split unless the source has one, then a validation split from the rest."""
    # NumPy freezes the stream of RandomState, so the splits outlive its upgrades.
    order = np.random.RandomState(0).permutation(len(source.train.examples))
    if source.test is None:
        held, order = np.split(order, [min(round(_TEST_FRACTION * len(order)), _MAX_TEST)])
        test = Subset(source.train, held)
    else:
        test = Subset.whole(source.test)
    held, order = np.split(order, [min(round(validation_fraction * len(order)), _MAX_VALIDATION)])
    return Splits(Subset(source.train, order), Subset(source.train, held), test)


def load_split(
    source: Source, split: str | None, validation_fraction: float = VALIDATION_FRACTION
) -> Dataset:
    """Reads the split of that name, or with none everything in the source's order."""
    if split is None:
        return concatenate([part for part in (source.train, source.test) if part])
    return look_up(split_source(source, validation_fraction)._asdict(), split, "split").load()
