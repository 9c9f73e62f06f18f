"""The check that float32, with its seven digits, keeps what a column says."""

import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Real

from mmjax.data.dataset import Dataset, Subset
from mmjax.errors import UserError

# Up to here, float32 holds every whole number.
_LARGEST_EXACT = 2**24
# The largest rounding error that is harmless, as a fraction of a column's range.
_HARMLESS = 1e-3
# A range below this fraction of the values is float64's own rounding, of a constant.
_FLOAT64_NOISE = 1e-13
_MOST_EXAMINED, _MOST_NAMED = 1_000, 10

_log = logging.getLogger(__name__)


def check_rounding(rows: Real[np.ndarray, "count features"], names: Sequence[str] = ()) -> None:
    """Refuses a column that lies so far from 0 that rounding would merge its values.

    `names` are what messages call the columns.
    """
    low, high = np.full(rows.shape[1], np.inf), np.full(rows.shape[1], -np.inf)
    for batch in Subset.whole(Dataset(rows)).batches():
        low, high = np.minimum(low, batch.min(axis=0)), np.maximum(high, batch.max(axis=0))
    size, span = np.maximum(-low, high), high - low
    crowded = (span > _FLOAT64_NOISE * size) & (size / _LARGEST_EXACT > _HARMLESS * span)
    notes = []
    for column in np.flatnonzero(crowded | (size > _LARGEST_EXACT)).tolist():
        values = rows[:, column].astype(float)
        if not len(changed := _changed(values)):
            continue
        errors = np.abs(changed - changed.astype(np.float32))
        worst = changed[errors.argmax()]
        name = names[column] if names else f"column {column + 1}"
        note = f"{name} has {worst:.16g}, which float32 rounds to {np.float32(worst):.16g}."
        # Dates, times and codes: whole numbers that all begin with much the same digits.
        counted = size[column] < 2**63 and span[column] < size[column] / 2 and not any(values % 1)
        if counted or (crowded[column] and errors.max() > _HARMLESS * span[column]):
            raise UserError(
                f"{note} Subtract a starting value from the column. "
                "In a table, data.id_columns leaves it out."
            )
        notes += [note] if errors.max() >= 1 else []
    if notes:
        _log.warning("Numbers keep about seven digits: %s", " ".join(notes[:_MOST_NAMED]))


def _changed(values: Float[np.ndarray, " count"]) -> Float[np.ndarray, " changed"]:
    """Returns some of the values that are neither a float32 nor the way that one is written."""
    values = values[values != values.astype(np.float32)][:_MOST_EXAMINED]
    rounded = values.astype(np.float32)
    shortest, nine_digits = rounded.astype(str), np.char.mod("%.9g", rounded)
    return values[(values != shortest.astype(float)) & (values != nine_digits.astype(float))]
