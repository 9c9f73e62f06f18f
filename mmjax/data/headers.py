"""Where a table's examples begin, below any title and the columns' names."""

import re
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from mmjax.data.numbers import is_error, looks_like_a_number
from mmjax.data.reading import Reading
from mmjax.errors import UserError

# The first rows that have anything in them, by the line that they end on.
Head: TypeAlias = dict[int, list[str]]

_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "inf", "-inf"}
# A first row is suspect if it has a pattern that fewer than this share of the others have.
_RARE = 0.05


def usual_width(rows: Head) -> int:
    widths = Counter(map(len, reversed(rows.values())))
    return widths.most_common(1)[0][0] if widths else 0


def find_header(rows: Head, reading: Reading) -> tuple[list[str], int]:
    """Returns the columns' names if there are any, and the line on which the examples begin."""
    width, values = usual_width(rows), {line: _values_in(row) for line, row in rows.items()}
    later = list(values.values())[len(rows) // 2 :]
    numeric = {n for n in range(width) if 2 * sum(n in row for row in later) > len(later)}
    if not numeric:
        raise UserError("it has no column of numbers.")
    first = next(line for line in rows if 2 * len(values[line] & numeric) >= len(numeric))
    if reading.header == "no":
        return [], first
    above = _just_above(first, rows)
    for line in above:
        # pandas leaves its row names unnamed, and R leaves out even their empty name.
        names = [""] * (len(rows[line]) == width - 1 > 1 and _has_row_names(first, rows)) + rows[
            line
        ]
        if (numeric - {0} or numeric) <= {place for place, name in enumerate(names) if name}:
            return [names[0].removeprefix("# "), *names[1:]], line + 1
    if _is_header(first, rows, reading):
        return rows[first], first + 1
    if above:
        raise UserError(
            f"line {above[-1]} doesn't name each of its {width} columns. Complete it. If it is a "
            "title, set data.header=no, and if the commas are decimal ones, data.decimal=comma."
        )
    return [], first


def _values_in(row: list[str]) -> set[int]:
    return {
        n
        for n, cell in enumerate(row)
        if looks_like_a_number(cell) or is_error(cell) or cell.lower() in _MISSING
    }


def _just_above(first: int, rows: Head) -> list[int]:
    """Returns the last block of lines before the examples, without comments but its last line."""
    block: list[int] = []
    for line in (line for line in rows if line < first):
        goes_on = block and block[-1] == line - 1 and not rows[block[-1]][0].startswith("#")
        block = [*block, line] if goes_on else [line]
    return block


def _has_row_names(first: int, rows: Head) -> bool:
    """Whether the first column, from that line on, is row names: text, or 0, 1, 2 or 1, 2, 3."""
    cells = [row[0] for line, row in rows.items() if line >= first]
    counts = ([str(n + start) for n in range(len(cells))] for start in (0, 1))
    return cells in counts or not any(map(looks_like_a_number, cells))


def _is_header(first: int, rows: Head, reading: Reading) -> bool:
    """Whether a first row of numbers is names, such as years, wavelengths or pandas' 0, 1, 2."""
    row, *others = (row for line, row in rows.items() if line >= first)
    asked = set(map(str, (*reading.id_columns, reading.label_column, *reading.columns)))
    if (
        reading.header == "yes"
        or row == list(reading.columns)
        or any(cell in asked and not cell.isdigit() for cell in row if cell)
        or (others and not row[0] and _has_row_names(first + 1, rows))
    ):
        return True
    if not any(
        pattern(row) and sum(map(pattern, others)) <= _RARE * len(others) for pattern in _PATTERNS
    ):
        return False
    if (cells := [cell for cell in row if cell]) == [str(n) for n in range(len(cells))]:
        return True
    raise UserError(
        f"line {first} may be the columns' names, or an example. Set data.header to yes or no."
    )


def _scale(row: list[str]) -> np.ndarray:
    """Returns a row's numbers if they only rise or only fall, and are round or many."""
    cells = [cell.removesuffix("%") for cell in row if looks_like_a_number(cell)]
    form = r"\d+(\.\d{1,2})?" if len(cells) < 8 else r"\d+(\.\d+)?"
    if len(cells) < 2 or not all(re.fullmatch(form, cell) for cell in cells):
        return np.empty(0)
    steps = np.diff(numbers := np.array(cells, float))
    return numbers if all(steps > 0) or all(steps < 0) else numbers[:0]


_PATTERNS: list[Callable[[list[str]], bool]] = [
    lambda row: len(_scale(row)) > 0,
    lambda row: len(scale := _scale(row)) > 0 and not np.any(scale % 1),
    lambda row: len(scale := _scale(row)) > 2 and np.allclose(np.diff(scale, 2), 0),
    lambda row: len(years := _scale(row)) > 0 and all(year in range(1900, 2100) for year in years),
]
