"""Refuses the parts of a table that are no examples: ids, totals, summaries and remarks."""

import re
from collections.abc import Collection

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Float

from mmjax.data.table_text import TextTable
from mmjax.errors import UserError

type Numbers = Float[np.ndarray, "rows columns"]

LEAVE_OUT = "Name it in data.id_columns to leave it out, or in data.label_column if it has classes."
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|row|no\.?|#|unnamed: \d+)|.*[a-z]I[Dd]")
_TOTAL = r"(?i)^((.* |sub-?)?totals?|sum):?$"
# These may also be categories, so they count only if they occur once, at an end of the table.
_SUMMARY = r"(?i)^(mean|average|median|s\.?t?d\.?(ev)?|min|max|count|n ?=):?$"
_LAST_ROWS = 8
# Of the rows. A text that is more frequent is a category.
_MOST_TOTALS = 0.3


def refuse_ids(table: TextTable, indices: list[int], numbers: Numbers) -> None:
    for index, values in zip(indices, numbers.T, strict=True):
        name_matches = table.names and _ID_NAME.fullmatch(table.names[index])
        values = values[~np.isnan(values)]
        if name_matches and not np.any(values % 1) and len(np.unique(values)) == len(values) > 0:
            raise UserError(
                f"{table.column_name(index)} looks like ids. {LEAVE_OUT} If not, rename it."
            )


def refuse_totals(table: TextTable, indices: list[int], numbers: Numbers) -> None:
    count = len(numbers)
    for column in (column for n, column in enumerate(table.columns) if n not in indices):
        totals, summaries = (
            np.flatnonzero(pc.match_substring_regex(column, pattern))
            for pattern in (_TOTAL, _SUMMARY)
        )
        rows = totals.tolist() if len(totals) <= max(_MOST_TOTALS * count, 1) else []
        for row in summaries[(summaries == 0) | (summaries >= count - _LAST_ROWS)].tolist():
            rows += [row] * (pc.sum(pc.equal(column, column[row])).as_py() == 1)
        if rows:
            raise UserError(
                f"line {table.lines[rows[0]]}, {column[rows[0]].as_py()!r:.60}, is not an example. "
                "Remove such rows, or if they are examples, change that text."
            )
    # A row of totals may leave some columns empty.
    filled = np.nan_to_num(numbers[:, ~np.isnan(numbers[-1])])
    others, last = filled[:-1], filled[-1]
    beyond = np.abs(last) > np.abs(others).max(axis=0, initial=0)
    if len(others) > 2 and beyond.any() and np.allclose(last, others.sum(axis=0), rtol=1e-3):
        raise UserError(f"line {table.lines[-1]} is the total of the others. Remove that row.")


def refuse_remarks(table: TextTable, indices: list[int], of_text: Collection[int]) -> None:
    """A footnote or a subheading has no numbers, and a text that no other row has."""
    filled = np.array([pc.not_equal(column, "") for column in table.columns])
    no_numbers = ~filled[indices].any(axis=0)
    alone = (filled.sum(axis=0) == 1) & (len(filled) > 2)
    for index, column in enumerate(table.columns):
        # Every id is a text that no other row has.
        suspects = no_numbers & filled[index] & (alone | (index in of_text))
        if not suspects.any():
            continue
        counts = column.value_counts()
        single = counts.field("values").filter(pc.equal(counts.field("counts"), 1))
        for row in np.flatnonzero(suspects & np.array(pc.is_in(column, single))).tolist():
            raise UserError(
                f"line {table.lines[row]} has {column[row].as_py()!r:.60} and no numbers. Remove "
                "it if it is a remark, or write NA in its cells of numbers if it is an example."
            )
