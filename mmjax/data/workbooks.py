"""Reads the cells of one sheet of a workbook. A cell that failed holds its error's text."""

import re
import warnings
import zipfile
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError

from mmjax.data.mapped import check_expansion
from mmjax.data.numbers import UNCOMPUTED
from mmjax.data.reading import Reading
from mmjax.errors import UserError

# Rows of equal length, starting at cell A1. An empty cell is None.
type Cells = list[list[Any]]
# Each formula's text, by its row and column from 0.
type Formulas = dict[tuple[int, int], str]

SUFFIXES = (".xlsx", ".xls", ".ods")
_XLSX_FORMULA = re.compile(rb"</(\w+:)?f>")
_XLSX_FORMULA_WITHOUT_VALUE = re.compile(rb"</(\w+:)?f>\s*+(?!<(\w+:)?v>[^<])")
_ODS_FORMULA_WITHOUT_VALUE = re.compile(
    rb'<table:table-cell(?![^>]*office:value-type)[^>]*table:formula="(?:\w+:)?([^"]*)"'
)


def read_cells(path: Path, reading: Reading) -> Cells:
    if zipped := zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            check_expansion(path, sum(member.file_size for member in archive.infolist()))
    try:
        book = CalamineWorkbook.from_path(str(path))
        sheets = {n: book.get_sheet_by_name(n, load_merged_cells=False) for n in book.sheet_names}
    except CalamineError as error:
        raise UserError(f"it is not a workbook ({error}).") from None
    formulas, stale = _formulas(path) if zipped else ({}, False)
    filled = [name for name, sheet in sheets.items() if sheet.height or formulas.get(name)]
    name = _chosen(list(sheets), filled, reading)
    rows = sheets[name].to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    cells = [[cell.value if isinstance(cell, CellError) else cell for cell in row] for row in rows]
    cells = _with_uncomputed(cells, formulas.get(name, {}), stale)
    # Only an empty cell can be part of a merged one. calamine reads no such ranges from a .ods.
    if path.suffix.lower() != ".ods" and any(None in row for row in cells):
        _fill_merged(cells, book.get_sheet_by_name(name, load_merged_cells=True).merged_cell_ranges)
    return cells


def _fill_merged(cells: Cells, ranges: list[tuple[tuple[int, int], tuple[int, int]]]) -> None:
    """Repeats the value of a cell that spans several rows, in those that have other cells."""
    filled = [any(cell is not None for cell in row) for row in cells]
    for (top, column), (bottom, _) in ranges:
        for row in range(top + 1, min(bottom + 1, len(cells))):
            if filled[row] and column < len(cells[row]):
                cells[row][column] = cells[top][column]


def _chosen(names: list[str], filled: list[str], reading: Reading) -> str:
    """Returns the name of the sheet to read. `filled` are the sheets that have cells."""
    asked = str(reading.sheet)
    # A second source, such as the samples in `compare`, need not have the first source's sheets.
    if len(filled) == 1 and (not asked or reading.columns):
        return filled[0]
    by_number = {str(number): name for number, name in enumerate(names, 1)}
    if (name := asked if asked in names else by_number.get(asked, "")) in filled:
        return name
    raise UserError(
        f"it has {len(filled)} sheets with cells, {filled!r:.300}. Set data.sheet to the name of "
        f"one{f', not {asked!r}' if asked else ''}."
    )


def _formulas(path: Path) -> tuple[dict[str, Formulas], bool]:
    """Returns each sheet's formulas if any may lack a value, and whether the values are stale."""
    with zipfile.ZipFile(path) as archive:

        def search(parts: str, pattern: bytes | re.Pattern[bytes]) -> re.Match[bytes] | None:
            names = (name for name in archive.namelist() if name.startswith(parts))
            return next(filter(None, (re.search(pattern, archive.read(n)) for n in names)), None)

        if found := search("content.xml", _ODS_FORMULA_WITHOUT_VALUE):
            raise UserError(
                f"its formula {found[1].decode()!r} has no value yet. Open the workbook in a "
                "spreadsheet program, and save it."
            )
        if search("content.xml", rb'number-rows-spanned="([2-9]|\d\d)'):
            raise UserError("it has cells that span several rows. Save it as a .xlsx.")
        stale = bool(search("xl/workbook.xml", rb'fullCalcOnLoad="(1|true)"'))
        if not search("xl/worksheets/", _XLSX_FORMULA if stale else _XLSX_FORMULA_WITHOUT_VALUE):
            return {}, False
    # calamine gives no formulas. openpyxl does, but is slow to import and to run.
    import openpyxl

    formulas = {}
    # openpyxl warns about styles and extensions that it could not write back.
    with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        for sheet in openpyxl.load_workbook(file, read_only=True).worksheets:
            sheet.reset_dimensions()
            formulas[sheet.title] = {
                (cell.row - 1, cell.column - 1): str(getattr(cell.value, "text", cell.value))
                for row in sheet.iter_rows()
                for cell in row
                if cell.data_type == "f"
            }
    return formulas, stale


def _with_uncomputed(cells: Cells, formulas: Formulas, stale: bool) -> Cells:
    """Marks the formulas that a program wrote and no spreadsheet has computed."""
    height = max([len(cells), *(row + 1 for row, _ in formulas)])
    width = max([*map(len, cells[:1]), *(column + 1 for _, column in formulas)])
    cells = [row + [None] * (width - len(row)) for row in cells + [[]] * (height - len(cells))]
    # XlsxWriter stores 0 in place of every formula's value.
    placeholders = stale and all(cells[row][column] == 0 for row, column in formulas)
    for (row, column), text in formulas.items():
        if placeholders or cells[row][column] is None:
            cells[row][column] = f"{UNCOMPUTED} {' '.join(text.split())}"
    return cells
