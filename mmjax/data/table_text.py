"""Splits a table's file into columns of text, and finds its delimiter, title and header."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4.dammit import UnicodeDammit
from jaxtyping import Float

from mmjax.data import workbooks
from mmjax.data.numbers import EMPTY, is_error, looks_like_a_number
from mmjax.data.reading import Reading
from mmjax.errors import UserError

# The comma is last, since files with the other delimiters may have decimal commas.
_DELIMITERS = "\t;|,"
_ROWS_EXAMINED = 200
# Either two columns of whole numbers, or one with decimal commas.
_AMBIGUOUS = re.compile(r"(-?\d++,\d++[\r\n]*+)++")

# The first non-empty rows of a file, by the number of the line on which each ends.
type FirstRows = dict[int, list[str]]

_MISSING = {*filter(None, EMPTY), "inf", "-inf"}
# A first row may be a header if it has a pattern that under this fraction of the other rows have.
_RARE = 0.05

_log = logging.getLogger(__name__)


class TextTable(NamedTuple):
    """A table whose cells are still text.

    Attributes:
        names: The column names. Empty if there is no header.
        columns: The cells of each column.
        lines: [rows], the line number of each row in the file.
        delimiter: The character between cells.
        decimal: "point" or "comma", or "" if the decimal mark is not known yet.
        stored: [rows, columns], a workbook's numeric cells, with NaN for its other cells.
    """

    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    delimiter: str
    decimal: str
    stored: Float[np.ndarray, "rows columns"] | None = None

    def column_name(self, index: int) -> str:
        return f"column {self.names[index]!r}" if self.names else f"column {index + 1}"


def read_text_table(path: Path, reading: Reading) -> TextTable:
    if path.suffix.lower() in workbooks.SUFFIXES:
        return _from_workbook(workbooks.read_cells(path, reading), reading)
    text = _text(path)
    if not reading.decimal and len(reading.columns) != 2 and _AMBIGUOUS.fullmatch(text):
        raise UserError("its commas may be decimal ones. Set data.decimal to comma or point.")
    text, delimiter = _delimited(text, reading.decimal)
    # Unquoted commas between cells can't also be decimal ones.
    decimal = "point" if delimiter == "," and '"' not in text else reading.decimal
    return _from_text(text, delimiter, decimal, reading)


def _from_workbook(cells: workbooks.Cells, reading: Reading) -> TextTable:
    def as_text(cell: object) -> object:
        if isinstance(cell, str):
            # Keep a row on one line, so that its line number is its row number in the workbook.
            return re.sub(r"[\r\n]+", " ", cell)
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(map(as_text, row) for row in cells)
    table = _from_text(text.getvalue(), "\t", reading.decimal, reading)
    stored = np.array([[c if type(c) in (int, float) else np.nan for c in row] for row in cells])
    return table._replace(stored=stored[table.lines - 1].astype(float))


def _from_text(text: str, delimiter: str, decimal: str, reading: Reading) -> TextTable:
    rows = _first_rows(text, delimiter)
    names, first = _find_header(rows, reading)
    columns = _columns(text, delimiter, first, _usual_width(rows))
    filled = np.any([pc.not_equal(column, "").to_numpy() for column in columns], axis=0)
    lines = first + np.flatnonzero(filled)
    if len(columns) == 1 and len(lines) and (skipped := lines[-1] - first + 1 - len(lines)):
        _log.warning("%d empty rows are skipped. Write NA in any that are missing values.", skipped)
    if any(names[len(columns) :]):
        raise UserError(f"its header names more columns than the {len(columns)} of its rows.")
    names = (names + [""] * len(columns))[: len(columns)] if names else []
    columns = [column.filter(filled) for column in columns]
    return TextTable(names, columns, lines, delimiter, decimal)


def _delimited(text: str, decimal: str) -> tuple[str, str]:
    """Returns the text, with tabs for any spaces between cells, and its delimiter."""

    def regular_rows(delimiter: str) -> int:
        width = _usual_width(rows := _first_rows(text, delimiter))
        return sum(len(row) == width > 1 for row in rows.values())

    only_decimal = decimal == "comma" and not re.search(r'"|\d\.\d|,[^\d]', text[:10_000])
    delimiter = max(_DELIMITERS.removesuffix("," * only_decimal), key=regular_rows)
    if regular_rows(delimiter):
        return text, delimiter
    # NumPy's savetxt separates numbers by spaces, and puts # before its header.
    spaced = re.sub(r"(?m)^ +|^# *(?=[^\W\d])| +(?=\r?$)", "", text)
    return re.sub(" +", "\t", spaced) if _usual_width(_first_rows(spaced, " ")) > 1 else text, "\t"


def _text(path: Path) -> str:
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def _first_rows(text: str, delimiter: str) -> FirstRows:
    lines = (match[0] for match in re.finditer(r"[^\r\n]*(\r\n|\r|\n|$)", text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return dict(islice(((line, row) for line, row in rows if any(row)), _ROWS_EXAMINED))


def _columns(text: str, delimiter: str, first: int, width: int) -> list[pa.ChunkedArray]:
    names, ragged = [str(n) for n in range(width)], []

    def note(row: pyarrow.csv.InvalidRow) -> str:
        ragged.extend([row] if row.text.strip(f' \t"{delimiter}\x1a') else [])
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.py_buffer(text.encode()),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=2**24, skip_rows=first - 1, column_names=names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=note,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if ragged:
        odd = ragged[0]
        raise UserError(
            f"line {odd.number}, {odd.text[:60]!r}, has {odd.actual_columns} cells, and the others "
            f"have {width}. Fix or remove that line."
        )
    swallowed_row = rf"\n([^\n]*[{delimiter}]){{{min(width - 1, 100)}}}"
    for column in table.columns if '"' in text else ():
        if (row := pc.index(pc.match_substring_regex(column, swallowed_row), True).as_py()) >= 0:
            raise UserError(
                f"a quote in line {first + row} is left open. Close or remove that quote."
            )
    return [pc.utf8_trim(column, ' \t"\xa0') for column in table.columns]


def _usual_width(rows: FirstRows) -> int:
    widths = Counter(map(len, reversed(rows.values())))
    return widths.most_common(1)[0][0] if widths else 0


def _find_header(rows: FirstRows, reading: Reading) -> tuple[list[str], int]:
    """Returns the column names, if any, and the number of the line on which the examples begin."""
    width, values = _usual_width(rows), {line: _values_in(row) for line, row in rows.items()}
    later = list(values.values())[len(rows) // 2 :]
    numeric = {n for n in range(width) if 2 * sum(n in row for row in later) > len(later)}
    if not numeric:
        # A title has only its first cell.
        lines = [n for n, row in rows.items() if len(row) == width and any(row[width > 1 :])]
        if not (lines and (reading.header or any(reading.columns))):
            raise UserError("it has no column of numbers. If that is right, set data.header.")
        return ([], lines[0]) if reading.header == "no" else (rows[lines[0]], lines[0] + 1)
    first = next(line for line in rows if 2 * len(values[line] & numeric) >= len(numeric))
    if reading.header == "no":
        # Rows before that one may have many empty cells.
        sparse = (n for n, row in rows.items() if values[n] and _has_no_text(row, numeric))
        return [], min(first, next(sparse, first))
    above = _just_above(first, rows)
    for line in above:
        # pandas leaves its row names unnamed, and R leaves out even their empty name.
        has_index = len(rows[line]) == width - 1 > 1 and _has_row_names(first, rows)
        names = [""] * has_index + rows[line]
        if (numeric - {0} or numeric) <= {n for n, name in enumerate(names) if name}:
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
    """Returns the indices of the cells that hold a number, an error or a missing value."""
    # Na is sodium.
    return {
        n
        for n, cell in enumerate(row)
        if looks_like_a_number(cell)
        or is_error(cell)
        or (cell.lower() in _MISSING and cell != "Na")
    }


def _has_no_text(row: list[str], indices: set[int]) -> bool:
    return len(row) > max(indices) and {n for n in indices if row[n]} <= _values_in(row)


def _just_above(first: int, rows: FirstRows) -> list[int]:
    """Returns the last block of adjacent lines before line `first`. A comment line ends a block."""
    block: list[int] = []
    for line in (line for line in rows if line < first):
        continues = block and block[-1] == line - 1 and not rows[block[-1]][0].startswith("#")
        block = [*block, line] if continues else [line]
    return block


def _has_row_names(first: int, rows: FirstRows) -> bool:
    """Whether the first column, from line `first` on, is text, or counts up from 0 or 1."""
    cells = [row[0] for line, row in rows.items() if line >= first]
    counts = ([str(n + start) for n in range(len(cells))] for start in (0, 1))
    return cells in counts or not any(map(looks_like_a_number, cells))


def _is_header(first: int, rows: FirstRows, reading: Reading) -> bool:
    """Whether a first row of numbers is a header, such as years, wavelengths or 0, 1, 2."""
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
        pattern(row) and sum(map(pattern, others)) <= _RARE * len(others)
        for pattern in _HEADER_PATTERNS
    ):
        return False
    if (cells := [cell for cell in row if cell]) == [str(n) for n in range(len(cells))]:
        return True
    raise UserError(
        f"line {first} may be the columns' names, or an example. Set data.header to yes or no."
    )


def _axis_values(row: list[str]) -> np.ndarray:
    """Returns a row's numbers if they look like an axis: monotonic, and either round or many."""
    cells = [cell.removesuffix("%") for cell in row if looks_like_a_number(cell)]
    form = r"\d+(\.\d{1,2})?" if len(cells) < 8 else r"\d+(\.\d+)?"
    if len(cells) < 2 or not all(re.fullmatch(form, cell) for cell in cells):
        return np.empty(0)
    steps = np.diff(numbers := np.array(cells, float))
    return numbers if all(steps > 0) or all(steps < 0) else numbers[:0]


_HEADER_PATTERNS: list[Callable[[list[str]], bool]] = [
    lambda row: len(_axis_values(row)) > 0,
    lambda row: len(axis := _axis_values(row)) > 0 and not np.any(axis % 1),
    lambda row: len(axis := _axis_values(row)) > 2 and np.allclose(np.diff(axis, 2), 0),
    lambda row: (
        len(years := _axis_values(row)) > 0 and all(year in range(1900, 2100) for year in years)
    ),
]
