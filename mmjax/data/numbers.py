"""Numbers as spreadsheets write them: with either decimal mark, grouping, currency or percent."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float

from mmjax.errors import UserError

# The prefix of the text that stands for a workbook's formula that has no computed value.
UNCOMPUTED = "#UNCOMPUTED!"
# What stands for a missing number, in lower case.
EMPTY = ("", "na", "n/a", "nan", "null", "none", "?")
# The decimal mark and the thousands separator of each convention.
_MARKS = {"point": (".", ","), "comma": (",", ".")}
_CLEANUPS = [
    (r"\x{2212}", "-"),
    (r"\p{Zs}*\p{Sc}\p{Zs}*|^['+]|\p{Zs}*%$", ""),
    (r"^\((.*)\)$", r"-\1"),
    # Twice, since the matches of neighbouring groups overlap.
    *[(r"(\d)[\p{Zs}'\x{2019}](\d{3})", r"\1\2")] * 2,
]


class NotANumberError(UserError):
    def __init__(self, column: int, row: int) -> None:
        self.column, self.row = column, row


def looks_like_a_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[^\w#]*\d([\d\s.,'\u2019]|[eE][-+]?\d)*\W*", cell))


def is_error(cell: str) -> bool:
    """Whether a spreadsheet could not compute the cell, as with #DIV/0! and #N/A."""
    return bool(re.fullmatch(rf"#N/A|#[A-Z][A-Z/0_]+[!?]|Err:\d{{3}}|{UNCOMPUTED} .*", cell))


def as_numbers(
    columns: Sequence[pa.ChunkedArray], decimal: str, prefer_point: bool
) -> Float[np.ndarray, "rows columns"]:
    """Parses all columns with one decimal mark: `decimal`, or the only mark that fits every cell.

    With `prefer_point`, 1.234 is read with a decimal point unless other cells rule that out.
    """
    if decimal == "point" or (prefer_point and not decimal):
        with suppress(pa.ArrowInvalid):
            if np.isfinite(numbers := _stacked(columns, lambda column: column)).all():
                return numbers
    cleaned = [_cleaned(column) for column in columns]
    mismatches = {
        name: _mismatches(cleaned, *_MARKS[name]) for name in ([decimal] if decimal else _MARKS)
    }
    fitting = [name for name in mismatches if not mismatches[name].any()]
    if not fitting:
        row, column = np.argwhere(min(mismatches.values(), key=np.count_nonzero))[0]
        raise NotANumberError(int(column), int(row))
    if len(fitting) > 1:
        ambiguous = "," if prefer_point else "[.,]"
        for column in cleaned:
            if cells := column.filter(pc.match_substring_regex(column, ambiguous)):
                raise UserError(
                    f"the mark in {cells[0]} may be a decimal mark or a thousands separator. "
                    "Set data.decimal to point or comma."
                )
    mark, grouping = _MARKS[fitting[0]]
    numbers = _stacked(
        cleaned, lambda c: pc.replace_substring(pc.replace_substring(c, grouping, ""), mark, ".")
    )
    percent = np.stack([pc.ends_with(column, "%").to_numpy() for column in columns], axis=1)
    return np.where(percent, numbers / 100, numbers)


def _cleaned(column: pa.ChunkedArray) -> pa.ChunkedArray:
    for pattern, replacement in _CLEANUPS:
        column = pc.replace_substring_regex(column, pattern, replacement)
    return column


def _mismatches(columns: Sequence[pa.ChunkedArray], mark: str, grouping: str) -> np.ndarray:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}]\d{{2,3}})*[{grouping}]\d{{3}})"
    number = rf"^-?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?$"
    return ~np.stack([pc.match_substring_regex(c, number).to_numpy() for c in columns], axis=1)


def _stacked(
    columns: Sequence[pa.ChunkedArray], rewrite: Callable[[pa.ChunkedArray], pa.ChunkedArray]
) -> Float[np.ndarray, "rows columns"]:
    return np.stack([rewrite(column).cast(pa.float64()).to_numpy() for column in columns], axis=1)
