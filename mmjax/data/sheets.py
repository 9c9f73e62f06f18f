"""A table's file as columns of text: its delimiter, any title, and its header."""

import csv
import io
import re
import zipfile
from collections import Counter
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from bs4.dammit import UnicodeDammit
from python_calamine import CalamineError, CalamineWorkbook

from mmjax.data.mapped import check_expansion
from mmjax.data.numbers import looks_like_a_number
from mmjax.data.reading import Reading
from mmjax.errors import UserError

# The comma is last, since the others go with decimal commas.
_DELIMITERS = "\t;|,"
_ROWS_EXAMINED = 200


class Sheet(NamedTuple):
    """`names` are empty with no header. `lines` says where in the file each row is."""

    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    delimiter: str


def read_sheet(path: Path, reading: Reading) -> Sheet:
    text = _workbook(path) if path.suffix.lower() in (".xlsx", ".xls", ".ods") else _text(path)
    delimiter = next((each for each in _DELIMITERS if _width(_head(text, each)) > 1), None)
    if delimiter is None:
        # NumPy's savetxt parts numbers by spaces.
        spaced = re.sub(r"(?m)^[# ]+| +(?=\r?$)", "", text)
        several = _width(_head(spaced, " ")) > 1
        text, delimiter = (re.sub(" +", "\t", spaced) if several else text), "\t"
    rows = _head(text, delimiter)
    names, first = _header(rows, reading)
    columns = _columns(text, delimiter, first, _width(rows))
    filled = np.any([pc.not_equal(column, "").to_numpy() for column in columns], axis=0)
    lines = first + np.flatnonzero(filled)
    names = (names + [""] * len(columns))[: max(len(columns), len(names))] if names else []
    if any(names[len(columns) :]):
        raise UserError(f"its header names more columns than the {len(columns)} of its rows.")
    return Sheet(names, [column.filter(filled) for column in columns], lines, delimiter)


def _text(path: Path) -> str:
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def _workbook(path: Path) -> str:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()))
    try:
        book = CalamineWorkbook.from_path(str(path))
        every = (book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names)
        sheets = [sheet for sheet in every if sheet.height]
    except CalamineError as error:
        raise UserError(f"it is not a workbook ({error}).") from None
    if len(sheets) != 1:
        raise UserError(f"it has {len(sheets)} sheets with cells. Save one as a file of its own.")
    rows, text = sheets[0].to_python(skip_empty_area=False), io.StringIO()
    whole = ([int(c) if isinstance(c, float) and c.is_integer() else c for c in r] for r in rows)
    csv.writer(text, delimiter="\t").writerows(whole)
    return text.getvalue()


def _head(text: str, delimiter: str) -> dict[int, list[str]]:
    """Returns the first rows that have anything in them, by the line that they end on."""
    lines = (match[0] for match in re.finditer(r"[^\r\n]*(\r\n|\r|\n|$)", text))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    return dict(islice(((line, row) for line, row in rows if any(row)), _ROWS_EXAMINED))


def _width(rows: dict[int, list[str]]) -> int:
    widths = Counter(map(len, reversed(rows.values())))
    return widths.most_common(1)[0][0] if widths else 0


def _header(rows: dict[int, list[str]], reading: Reading) -> tuple[list[str], int]:
    """Returns the columns' names if there are any, and the line on which the examples begin."""
    numbers = {
        line: {n for n, c in enumerate(row) if looks_like_a_number(c)} for line, row in rows.items()
    }
    later = list(numbers.values())[len(rows) // 2 :]
    numeric = {n for n in range(_width(rows)) if 2 * sum(n in row for row in later) > len(later)}
    if not numeric:
        raise UserError("it has no column of numbers.")
    first = next(line for line in rows if 2 * len(numbers[line] & numeric) >= len(numeric))
    above = [line for line in rows if line < first]
    # pandas and R leave the first column unnamed.
    named = numeric - {0} or numeric
    full = [n for n in above if named <= {place for place, cell in enumerate(rows[n]) if cell}]
    if not full and reading.header != "no" and _is_header(first, rows, reading):
        full = [first]
    if full:
        start, *others = rows[full[0]]
        return [start.removeprefix("# "), *others], full[0] + 1
    if above and reading.header != "no":
        raise UserError(
            f"line {above[-1]} doesn't name each of its {_width(rows)} columns. Complete it, or "
            "set data.header=no. For one column with decimal commas, use points."
        )
    return [], first


def _is_header(first: int, rows: dict[int, list[str]], reading: Reading) -> bool:
    """Whether a first row of numbers is names, such as years, wavelengths or pandas' 0, 1, 2."""

    def counts_up(row: list[str]) -> bool:
        numbers = [cell for cell in row if re.fullmatch(r"\d+(\.\d+)?", cell)]
        least = 2 if all(map(str.isdigit, numbers)) else 8
        rising = all(float(a) < float(b) for a, b in pairwise(numbers))
        return rising and len(numbers) >= max(least, sum(map(looks_like_a_number, row)))

    row, *others = (row for line, row in rows.items() if line >= first)
    asked = set(map(str, (*reading.id_columns, reading.label_column, *reading.columns)))
    known = any(cell in asked and not cell.isdigit() for cell in row if cell)
    if reading.header == "yes" or known or (reading.columns and row == list(reading.columns)):
        return True
    if not counts_up(row) or any(map(counts_up, others)):
        return False
    if (cells := [cell for cell in row if cell]) == [str(n) for n in range(len(cells))]:
        return True
    raise UserError(
        f"line {first} may be the columns' names, or an example. Set data.header to yes or no."
    )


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
        row = ragged[0]
        raise UserError(
            f"line {row.number}, {row.text[:60]!r}, has {row.actual_columns} cells, and the others "
            f"have {width}. Mend or remove it."
        )
    return [pc.utf8_trim(column, ' \t"\xa0') for column in table.columns]
