"""Training, validation and test splits that don't depend on any seed."""

from typing import NamedTuple

from mmjax.data.dataset import Dataset, Source, Subset, concatenate
from mmjax.data.repeats import first_occurrences, hold_out, shuffled
from mmjax.errors import look_up

VALIDATION_FRACTION = 0.15
_TEST_FRACTION = 0.2
MAX_VALIDATION = 5_000
_MAX_TEST = 10_000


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
