"""A transform for each column of a table, so that samples come back as valid rows.

A cell is a number, the index of its category, or NaN if it is empty.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import ndtr, ndtri, pdtrc

from mmjax.errors import look_up

type Cells = Float[np.ndarray, " count"]
type Rows = Float[np.ndarray, "count columns"]
type Coordinates = Float[np.ndarray, "count width"]

# The fraction of cells whose value occurs once estimates the chance of a new value (Good-Turing).
# Below this fraction, a column of up to this many values takes only the values that it has.
_NEW_VALUES, _MOST_LISTED = 0.02, 100
# In any other column, a value is a spike if rounding explains its repeats with this chance or less.
_CHANCE, _NEIGHBOURS = 1e-4, 3
_FEWEST_IN_SPIKE, _MOST_SPIKES = 3, 300
# More quantiles would follow the sampling noise, and reveal single cells.
_CELLS_PER_QUANTILE, _FEWEST_QUANTILES, _MOST_QUANTILES = 20, 8, 100
_DECIMALS = range(-6, 7)
# The distance between a coordinate's values for "no" and "yes", beside noise of size 1.
_YES = 2.0


class Quantiles(NamedTuple):
    """Maps numbers to their normal scores Φ⁻¹(F(x)), for the data's distribution function F.

    Attributes:
        values: Increasing quantiles, from the least value to the greatest.
        scores: Those values' normal scores. Others are interpolated.
        spikes: The indices of the values that a score is rounded to, if it is nearest to theirs.
        decimals: The decimal places that every value has, or None for too many.
    """

    values: list[float]
    scores: list[float]
    spikes: list[int]
    decimals: int | None

    @classmethod
    def fit(cls, cells: Cells) -> "Quantiles":
        values, counts = np.unique(cells, return_counts=True)
        levels = (np.cumsum(counts) - counts / 2) / len(cells)
        exact = (n for n in _DECIMALS if np.array_equal(_rounded(values, n), values))
        decimals = next(exact, None)
        seldom_new = len(values) <= 2 or np.sum(counts == 1) <= _NEW_VALUES * len(cells)
        is_spike = np.ones(len(values), bool)
        if not (seldom_new and len(values) <= _MOST_LISTED):
            is_spike = _are_spikes(values, counts, 0 if decimals is None else 10.0**-decimals)
        wanted = np.clip(len(cells) // _CELLS_PER_QUANTILE, _FEWEST_QUANTILES, _MOST_QUANTILES)
        # Evenly spaced scores follow a heavy tail, which evenly spaced levels would cut across.
        even = ndtr(np.linspace(ndtri(levels[0]), ndtri(levels[-1]), wanted))
        spikes = np.flatnonzero(is_spike)
        # A spike's neighbours keep any gap beside it empty.
        kept = [np.searchsorted(levels, even), [0, len(values)], spikes - 1, spikes, spikes + 1]
        knots = np.unique(np.concatenate(kept).clip(0, len(values) - 1))
        parts = values[knots], ndtri(levels[knots]), np.flatnonzero(is_spike[knots])
        return cls(parts[0].tolist(), parts[1].tolist(), parts[2].tolist(), decimals)

    @property
    def width(self) -> int:
        return 1

    @property
    def midpoints(self) -> list[float]:
        return [(low + high) / 2 for low, high in pairwise(self.scores)]

    def encode(self, cells: Cells) -> Coordinates:
        return np.interp(cells, self.values, self.scores)[:, None]

    def decode(self, z: Coordinates) -> Cells:
        values, scores = np.array(self.values), np.array(self.scores)
        nearest = np.searchsorted(self.midpoints, z[:, 0])
        if not len(others := np.setdiff1d(np.arange(len(values)), self.spikes)):
            return values[nearest]
        between = np.interp(z[:, 0], scores[others], values[others])
        between = between if self.decimals is None else _rounded(between, self.decimals)
        return np.where(np.isin(nearest, self.spikes), values[nearest], between)

    def allows(self, cells: Cells) -> Bool[np.ndarray, " count"]:
        if len(self.spikes) == len(self.values):
            return np.isin(cells, self.values)
        exact = self.decimals is None or _rounded(cells, self.decimals) == cells
        return (self.values[0] <= cells) & (cells <= self.values[-1]) & exact


class OneHot(NamedTuple):
    """Gives each category that the data has a coordinate, and decodes to the largest."""

    values: list[float]

    @property
    def width(self) -> int:
        return len(self.values)

    def encode(self, cells: Cells) -> Coordinates:
        return _YES * (cells[:, None] == self.values)

    def decode(self, z: Coordinates) -> Cells:
        return np.take(self.values, z.argmax(axis=1)) if self.values else np.full(len(z), np.nan)

    def allows(self, cells: Cells) -> Bool[np.ndarray, " count"]:
        return np.isin(cells, self.values)


class Standardised(NamedTuple):
    """(x - mean) / deviation, with no bounds and no rounding."""

    mean: float
    deviation: float

    @property
    def width(self) -> int:
        return 1

    def encode(self, cells: Cells) -> Coordinates:
        return (cells[:, None] - self.mean) / (self.deviation or 1)

    def decode(self, z: Coordinates) -> Cells:
        return self.mean + self.deviation * z[:, 0]

    def allows(self, cells: Cells) -> Bool[np.ndarray, " count"]:
        return np.isfinite(cells)


_KINDS: dict[str, Any] = {"quantiles": Quantiles, "one_hot": OneHot, "standardised": Standardised}


class Column(NamedTuple):
    """A transform. With `has_empty`, one more coordinate says whether the cell is empty."""

    transform: Quantiles | OneHot | Standardised
    has_empty: bool

    @classmethod
    def fit(cls, cells: Cells, is_text: bool, unbounded: bool) -> "Column":
        filled = cells[~np.isnan(cells)]
        distinct, has_empty = np.unique(filled), len(filled) < len(cells)
        # Two categories need only one coordinate.
        if not len(filled) or (is_text and len(distinct) > 2):
            return cls(OneHot(distinct.tolist()), has_empty)
        if unbounded and not is_text:
            moments = filled.mean(dtype=float), filled.std(dtype=float)
            return cls(Standardised(*map(float, moments)), has_empty)
        return cls(Quantiles.fit(filled), has_empty)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Column":
        kind = look_up(_KINDS, record["kind"], "kind of column")
        return cls(kind(*(record[name] for name in kind._fields)), record["has_empty"])

    def record(self) -> dict[str, Any]:
        (kind,) = (name for name, each in _KINDS.items() if isinstance(self.transform, each))
        return {"kind": kind, "has_empty": self.has_empty} | self.transform._asdict()

    @property
    def width(self) -> int:
        return self.transform.width + self.has_empty

    @property
    def thresholds(self) -> list[list[float]]:
        """For each coordinate, where decoding goes from one value to the next."""
        transform = self.transform
        own = [transform.midpoints] if isinstance(transform, Quantiles) else [[]] * transform.width
        return own + [[_YES / 2]] * self.has_empty

    def encode(self, cells: Cells) -> Coordinates:
        empty = np.isnan(cells)[:, None]
        z = np.where(empty, 0, self.transform.encode(cells))
        return np.hstack([z, _YES * empty]) if self.has_empty else z

    def decode(self, z: Coordinates) -> Cells:
        cells = self.transform.decode(z[:, : self.transform.width])
        return np.where(z[:, -1] > _YES / 2, np.nan, cells) if self.has_empty else cells

    def allows(self, cells: Cells) -> Bool[np.ndarray, " count"]:
        """Whether each cell has a form and a range that the data's cells have."""
        return np.where(np.isnan(cells), self.has_empty, self.transform.allows(cells))


@dataclass(frozen=True)
class Table:
    """A table's columns. A flow is given those at the indices `given`, and generates the others."""

    columns: tuple[Column, ...]
    given: tuple[int, ...] = ()

    @classmethod
    def fit(
        cls,
        rows: Rows,
        categories: Sequence[Sequence[str]] = (),
        unbounded: Collection[int] = (),
        given: Iterable[int] = (),
    ) -> "Table":
        """`categories` has each column's names, which a column of numbers has none of."""
        is_text = [bool(names) for names in categories] or [False] * rows.shape[1]
        columns = (Column.fit(cells, is_text[n], n in unbounded) for n, cells in enumerate(rows.T))
        return cls(tuple(columns), tuple(given))

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Table":
        return cls(tuple(map(Column.from_record, record["columns"])), tuple(record["given"]))

    def record(self) -> dict[str, Any]:
        return {"columns": [column.record() for column in self.columns], "given": self.given}

    @property
    def generated(self) -> tuple[int, ...]:
        return tuple(n for n in range(len(self.columns)) if n not in self.given)

    def width(self, indices: Sequence[int]) -> int:
        return sum(self.columns[n].width for n in indices)

    def encode(self, rows: Rows, indices: Sequence[int]) -> Coordinates:
        """Returns the coordinates of the columns at `indices`, side by side."""
        return np.hstack([self.columns[n].encode(rows[:, n]) for n in indices], dtype=np.float32)

    def decode(self, z: Coordinates, indices: Sequence[int]) -> Rows:
        """Returns rows with the columns at `indices`. Their other cells are empty."""
        rows = np.full((len(z), len(self.columns)), np.nan, np.float32)
        ends = np.cumsum([self.columns[n].width for n in indices])
        for index, part in zip(indices, np.split(z, ends[:-1], axis=1), strict=True):
            rows[:, index] = self.columns[index].decode(part)
        return rows

    def allows(self, rows: Rows) -> Bool[np.ndarray, "count columns"]:
        return np.transpose([column.allows(rows[:, n]) for n, column in enumerate(self.columns)])


def _are_spikes(
    values: Cells, counts: Int[np.ndarray, " count"], step: float
) -> Bool[np.ndarray, " count"]:
    """Whether each value is far more frequent than its neighbours on a grid of this `step`.

    Keeping other repeats exact would copy the data's sampling noise.
    """
    positions, totals = np.arange(len(values)), np.append(0, np.cumsum(counts))
    first, last = ((positions + side * _NEIGHBOURS).clip(0, len(values) - 1) for side in (-1, 1))
    around = totals[last + 1] - totals[first] - counts
    expected = around * step / (values[last].astype(float) - values[first])
    frequent = np.argsort(np.argsort(-counts, kind="stable")) < _MOST_SPIKES
    return frequent & (counts >= _FEWEST_IN_SPIKE) & (pdtrc(counts - 1, expected) < _CHANCE)


def _rounded(values: Cells, decimals: int) -> Cells:
    # Adding 0 turns -0 into 0.
    return np.round(values.astype(float), decimals).astype(np.float32) + 0
