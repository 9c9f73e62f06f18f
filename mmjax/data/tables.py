"""Tables of numbers, with an example in each row."""

import re
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from jaxtyping import Float

from mmjax.data.arrays import as_dataset
from mmjax.data.dataset import Source
from mmjax.data.numbers import (
    UNCOMPUTED,
    NotANumberError,
    as_numbers,
    is_error,
    looks_like_a_number,
)
from mmjax.data.reading import Reading
from mmjax.data.sheets import Sheet, read_sheet
from mmjax.errors import UserError
from mmjax.storage.samples import unquoted_name

_LIKE_AN_ID = re.compile(r"(?i:(.*[ _.-])?id|index|row|no\.?|#|unnamed: \d+)|.*[a-z]I[Dd]")
_A_SUMMARY = re.compile(r"(?i)((grand )?totals?|sum|mean|average|median|s\.?t?d\.?(ev)?):?")
_ROLES = "Name it in data.id_columns to leave it out, or in data.label_column if it has classes."


def read_table(path: Path, reading: Reading) -> Source:
    sheet = read_sheet(path, reading)
    sheet = sheet._replace(names=[unquoted_name(name) for name in sheet.names])
    if not len(sheet.lines):
        raise UserError("it has no rows below its header.")
    label, places = _roles(sheet, reading)
    numbers = _numbers(sheet, places)
    _refuse_ids(sheet, places, numbers)
    _refuse_totals(sheet, places, numbers)
    names = tuple(sheet.names[n] for n in places if sheet.names)
    labels = None if label is None else _labels(sheet, label)
    dataset = as_dataset(numbers, labels, names=[_called(sheet, place) for place in places])
    return Source(dataset, columns=names)


def _numbers(sheet: Sheet, places: list[int]) -> Float[np.ndarray, "rows columns"]:
    columns, stored = [sheet.columns[n] for n in places], sheet.stored
    if stored is not None:
        # The decimal mark is that of a workbook's text. Its numbers have none.
        columns = [pc.if_else(np.isnan(stored[:, n]), sheet.columns[n], "0") for n in places]
    try:
        numbers = as_numbers(columns, sheet.decimal, sheet.delimiter != ";")
    except NotANumberError as cell:
        raise _not_a_number(sheet, places[cell.column], cell.row) from None
    if stored is None:
        return numbers
    return np.where(np.isnan(stored[:, places]), numbers, stored[:, places])


def _roles(sheet: Sheet, reading: Reading) -> tuple[int | None, list[int]]:
    """Returns the place of the labels, and those of the data."""
    every = list(range(len(sheet.columns)))
    if any(reading.columns) and sheet.names:
        asked = str(reading.label_column).strip().lower()
        by_number = asked.isdigit() and len(every) > len(reading.columns)
        has_label = by_number or asked in {name.lower() for name in sheet.names if name}
        label = _place(sheet, reading.label_column) if has_label else None
        if list(reading.columns) == sheet.names:
            return label, every
        return label, [_place(sheet, name, by_number=False) for name in reading.columns]
    if len(reading.columns) == len(every):
        # Such as a run's own samples, which have no ids or labels.
        return None, every
    label = _place(sheet, reading.label_column) if reading.label_column else None
    left_out = {label, *(_place(sheet, name) for name in reading.id_columns)}
    for place, column in enumerate(sheet.columns):
        unnamed = not (sheet.names and sheet.names[place])
        # pandas and R write their row names under an empty name.
        row_names = place == 0 and bool(sheet.names)
        if unnamed and row_names and place not in left_out:
            _check_row_names(sheet)
        if unnamed and (row_names or pc.all(pc.equal(column, "")).as_py()):
            left_out.add(place)
    if not (places := [n for n in range(len(sheet.columns)) if n not in left_out]):
        raise UserError("no column is left, once its ids and labels are taken out.")
    return label, places


def _check_row_names(sheet: Sheet) -> None:
    """Row names are text or whole numbers. Decimals may be data whose name is missing."""
    cells = sheet.columns[0]
    is_number = pc.match_substring_regex(cells, r"^([-+]?\d*[.,]?\d*([eE][-+]?\d+)?)$")
    decimals = cells.filter(pc.match_substring_regex(cells, r"[.,]\d*[1-9]"))
    if pc.all(is_number).as_py() and len(decimals):
        raise UserError(
            f"its first column has no name, and numbers such as {decimals[0]}. "
            "Name it, or leave it out with data.id_columns=1."
        )


def _place(sheet: Sheet, name: str | int, by_number: bool = True) -> int:
    text = str(name).strip()
    places = [n for n, each in enumerate(sheet.names) if each == text]
    places = places or [n for n, each in enumerate(sheet.names) if each.lower() == text.lower()]
    if len(places) == 1:
        return places[0]
    if by_number and text.isdigit() and 1 <= int(text) <= len(sheet.columns):
        return int(text) - 1
    known = f"Its columns are {sheet.names!r:.300}." if sheet.names else "Give a number from 1."
    raise UserError(f"it has {len(places) or 'no'} columns called {text!r}. {known}")


def _labels(sheet: Sheet, place: int) -> np.ndarray:
    cells = sheet.columns[place].to_pylist()
    labels = np.array([unicodedata.normalize("NFC", " ".join(cell.split())) for cell in cells])
    if len(empty := np.flatnonzero(labels == "")):
        raise UserError(f"line {sheet.lines[empty[0]]} has no label. Give it one.")
    if errors := [label for label in np.unique(labels) if is_error(label)]:
        raise _not_computed(sheet, place, np.flatnonzero(np.isin(labels, errors))[0])
    whole = all(re.fullmatch(r"0|-?[1-9]\d{0,8}", label) for label in np.unique(labels))
    return labels.astype(int) if whole else labels


def _not_computed(sheet: Sheet, place: int, row: int) -> UserError:
    cell = sheet.columns[place][row].as_py()
    found = f"line {sheet.lines[row]} has {cell.removeprefix(f'{UNCOMPUTED} ')!r:.60}"
    if cell.startswith(UNCOMPUTED):
        return UserError(
            f"{found} in {_called(sheet, place)}, a formula with no value yet. "
            "Open the workbook in a spreadsheet program, and save it."
        )
    return UserError(f"{found} in {_called(sheet, place)}. Correct or remove that row.")


def _not_a_number(sheet: Sheet, place: int, row: int) -> UserError:
    cells, column = sheet.columns[place], _called(sheet, place)
    if is_error(cells[row].as_py()):
        return _not_computed(sheet, place, row)
    first = cells[:20].to_pylist()
    if 2 * sum(map(looks_like_a_number, first)) < len(first):
        return UserError(f"{column} is not numbers: it has {cells[row].as_py()[:40]!r}. {_ROLES}")
    found = repr(cells[row].as_py()[:40]) if cells[row].as_py() else "nothing"
    return UserError(
        f"line {sheet.lines[row]} has {found} in {column}, which is not a finite number like the "
        "others. Mend or remove that row, or leave the column out with data.id_columns."
    )


def _refuse_ids(sheet: Sheet, places: list[int], numbers: np.ndarray) -> None:
    for place, values in zip(places, numbers.T, strict=True):
        named_so = sheet.names and _LIKE_AN_ID.fullmatch(sheet.names[place])
        if named_so and not np.any(values % 1) and len(np.unique(values)) == len(values):
            raise UserError(f"{_called(sheet, place)} looks like ids. {_ROLES} If not, rename it.")


def _refuse_totals(sheet: Sheet, places: list[int], numbers: np.ndarray) -> None:
    for column in (column for n, column in enumerate(sheet.columns) if n not in places):
        for row in (0, len(numbers) - 1):
            named_so = _A_SUMMARY.fullmatch(name := column[row].as_py())
            if named_so and pc.sum(pc.equal(column, name)).as_py() == 1:
                raise UserError(
                    f"line {sheet.lines[row]}, {name!r}, is no example. Remove that row."
                )
    others, last = numbers[:-1], numbers[-1]
    beyond = np.abs(last) > np.abs(others).max(axis=0, initial=0)
    if len(others) > 2 and beyond.any() and np.allclose(last, others.sum(axis=0), rtol=1e-3):
        raise UserError(f"line {sheet.lines[-1]} is the total of the others. Remove that row.")


def _called(sheet: Sheet, place: int) -> str:
    return f"column {sheet.names[place]!r}" if sheet.names else f"column {place + 1}"
