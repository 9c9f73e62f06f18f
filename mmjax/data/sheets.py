"""A table's file as columns of text: its delimiter, any title, and its header."""

import csv
import io
import re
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
from mmjax.data.headers import Head, find_header, usual_width
from mmjax.data.reading import Reading
from mmjax.errors import UserError

# The comma is last, since the others go with decimal commas.
_DELIMITERS = "\t;|,"
_ROWS_EXAMINED = 200
# Either two columns of whole numbers, or one with decimal commas.
_UNCLEAR = re.compile(r"(-?\d++,\d++[\r\n]*+)++")


class Sheet(NamedTuple):
    """`names` are empty with no header. `lines` says where in the file each row is.

    `stored` has a workbook's cells that are numbers, and NaN for its other cells.
    """

    names: list[str]
    columns: list[pa.ChunkedArray]
    lines: np.ndarray
    delimiter: str
    decimal: str
    stored: Float[np.ndarray, "rows columns"] | None = None


def read_sheet(path: Path, reading: Reading) -> Sheet:
    if path.suffix.lower() in workbooks.SUFFIXES:
        return _of_workbook(workbooks.read_cells(path, reading), reading)
    text = _text(path)
    if not reading.decimal and len(reading.columns) != 2 and _UNCLEAR.fullmatch(text):
        raise UserError("its commas may be decimal ones. Set data.decimal to comma or point.")
    text, delimiter = _delimited(text, reading.decimal)
    # Unquoted commas between cells can't also be decimal ones.
    decimal = "point" if delimiter == "," and '"' not in text else reading.decimal
    return _of_text(text, delimiter, decimal, reading)


def _of_workbook(cells: workbooks.Cells, reading: Reading) -> Sheet:
    def written(cell: object) -> object:
        if isinstance(cell, str):
            # A row stays on one line, so that its line is its number in the workbook.
            return re.sub(r"[\r\n]+", " ", cell)
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(map(written, row) for row in cells)
    sheet = _of_text(text.getvalue(), "\t", reading.decimal, reading)
    stored = np.array([[c if type(c) in (int, float) else np.nan for c in row] for row in cells])
    return sheet._replace(stored=stored[sheet.lines - 1].astype(float))


def _of_text(text: str, delimiter: str, decimal: str, reading: Reading) -> Sheet:
    rows = _head(text, delimiter)
    names, first = find_header(rows, reading)
    columns = _columns(text, delimiter, first, usual_width(rows))
    filled = np.any([pc.not_equal(column, "").to_numpy() for column in columns], axis=0)
    lines = first + np.flatnonzero(filled)
    if any(names[len(columns) :]):
        raise UserError(f"its header names more columns than the {len(columns)} of its rows.")
    names = (names + [""] * len(columns))[: len(columns)] if names else []
    return Sheet(names, [column.filter(filled) for column in columns], lines, delimiter, decimal)


def _delimited(text: str, decimal: str) -> tuple[str, str]:
    """Returns the text, with tabs for any spaces between cells, and its delimiter."""

    def regular_rows(delimiter: str) -> int:
        width = usual_width(rows := _head(text, delimiter))
        return sum(len(row) == width > 1 for row in rows.values())

    only_decimal = decimal == "comma" and not re.search(r'"|\d\.\d|,[^\d]', text[:10_000])
    delimiter = max(_DELIMITERS.removesuffix("," * only_decimal), key=regular_rows)
    if regular_rows(delimiter):
        return text, delimiter
    # NumPy's savetxt parts numbers by spaces, and puts # before its header.
    spaced = re.sub(r"(?m)^ +|^# *(?=[^\W\d])| +(?=\r?$)", "", text)
    return re.sub(" +", "\t", spaced) if usual_width(_head(spaced, " ")) > 1 else text, "\t"


def _text(path: Path) -> str:
    return UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def _head(text: str, delimiter: str) -> Head:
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
            f"have {width}. Mend or remove that line."
        )
    a_whole_row = rf"\n([^\n]*[{delimiter}]){{{min(width - 1, 100)}}}"
    for column in table.columns if '"' in text else ():
        if (row := pc.index(pc.match_substring_regex(column, a_whole_row), True).as_py()) >= 0:
            raise UserError(
                f"a quote in line {first + row} is left open. Close or remove that quote."
            )
    return [pc.utf8_trim(column, ' \t"\xa0') for column in table.columns]
