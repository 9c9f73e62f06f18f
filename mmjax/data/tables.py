"""Tables of numbers and categories, with an example in each row."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from mmjax.data.arrays import as_dataset
from mmjax.data.classes import category_indices
from mmjax.data.dataset import Source
from mmjax.data.numbers import (
    EMPTY,
    UNCOMPUTED,
    NotANumberError,
    as_numbers,
    is_error,
    looks_like_a_number,
)
from mmjax.data.reading import Reading
from mmjax.data.table_text import TextTable, read_text_table
from mmjax.errors import UserError, explaining
from mmjax.storage.samples import unquoted

_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|row|no\.?|#|unnamed: \d+)|.*[a-z]I[Dd]")
_SUMMARY_NAME = re.compile(r"(?i)((grand )?totals?|sum|mean|average|median|s\.?t?d\.?(ev)?):?")
_HINT = "Name it in data.id_columns to leave it out, or in data.label_column if it has classes."
_CELLS_EXAMINED, _MOST_CATEGORIES = 20, 100


def read_table(path: Path, reading: Reading) -> Source:
    table = read_text_table(path, reading)
    table = table._replace(names=[unquoted(name) for name in table.names])
    if not len(table.lines):
        raise UserError("it has no rows below its header.")
    label, indices = _select_columns(table, reading)
    known = _text_columns(table, indices, reading)
    numeric = [index for index in indices if index not in known]
    cells, categories = np.empty((len(table.lines), len(table.columns))), {}
    if numeric:
        cells[:, numeric] = numbers = _numbers(table, numeric)
        _refuse_ids(table, numeric, numbers)
        _refuse_totals(table, numeric, numbers)
        _refuse_remarks(table, numbers)
    for index, names in known.items():
        distinct, positions = _texts(table, index)
        with explaining(f"in {_column_name(table, index)}"):
            found, categories[index] = category_indices(distinct.tolist(), names)
        cells[:, index] = found[positions]
    labels = None if label is None else _labels(table, label)
    shown = [_column_name(table, index) for index in indices]
    return Source(
        as_dataset(cells[:, indices], labels, names=shown, allow_empty=True),
        columns=tuple(table.names[n] for n in indices if table.names),
        categories=tuple(categories.get(n, ()) for n in indices if categories),
    )


def _text_columns(
    table: TextTable, indices: list[int], reading: Reading
) -> dict[int, Sequence[str]]:
    """Returns the indices of the columns of categories, each with any that are already known."""
    if reading.columns:
        pairs = zip(indices, reading.categories, strict=False)
        return {index: names for index, names in pairs if names}
    asked = {_column_index(table, name) for name in reading.category_columns}
    found = [index for index in indices if index not in asked and _is_text(table.columns[index])]
    for index in found:
        cells = table.columns[index].filter(pc.not_equal(table.columns[index], ""))
        if len(distinct := cells.unique()) > min(_MOST_CATEGORIES, len(table.lines) / 2):
            raise UserError(
                f"{_column_name(table, index)} is not numbers: it has {len(distinct):,} different "
                f"texts, such as {distinct[0].as_py()[:40]!r}. {_HINT} To generate those texts, "
                "name it in data.category_columns."
            )
    return {index: () for index in indices if index in asked or index in found}


def _is_text(cells: pa.ChunkedArray) -> bool:
    first = cells.filter(pc.invert(_are_empty(cells)))[:_CELLS_EXAMINED].to_pylist()
    return 2 * sum(looks_like_a_number(cell) or is_error(cell) for cell in first) < len(first)


def _are_empty(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.is_in(pc.ascii_lower(cells), pa.array(EMPTY))


def _numbers(table: TextTable, indices: list[int]) -> Float[np.ndarray, "rows columns"]:
    columns, stored = [table.columns[n] for n in indices], table.stored
    if stored is not None:
        # The decimal mark applies only to a workbook's text cells, not to its numeric cells.
        columns = [pc.if_else(np.isnan(stored[:, n]), table.columns[n], "0") for n in indices]
    empty = [_are_empty(column) for column in columns]
    columns = [pc.if_else(mask, "0", column) for mask, column in zip(empty, columns, strict=True)]
    try:
        numbers = as_numbers(columns, table.decimal, table.delimiter != ";")
    except NotANumberError as cell:
        raise _not_a_number(table, indices[cell.column], cell.row) from None
    numbers[np.transpose(empty)] = np.nan
    if stored is None:
        return numbers
    return np.where(np.isnan(stored[:, indices]), numbers, stored[:, indices])


def _select_columns(table: TextTable, reading: Reading) -> tuple[int | None, list[int]]:
    """Returns the index of the label column, and the indices of the data columns."""
    every = list(range(len(table.columns)))
    if any(reading.columns) and table.names:
        asked = str(reading.label_column).strip().lower()
        by_number = asked.isdigit() and len(every) > len(reading.columns)
        has_label = by_number or asked in {name.lower() for name in table.names if name}
        label = _column_index(table, reading.label_column) if has_label else None
        if list(reading.columns) == table.names:
            return label, every
        return label, [_column_index(table, name, by_number=False) for name in reading.columns]
    if len(reading.columns) == len(every):
        # For example, a run's own samples, which have no ids or labels.
        return None, every
    label = _column_index(table, reading.label_column) if reading.label_column else None
    left_out = {label, *(_column_index(table, name) for name in reading.id_columns)}
    for index, column in enumerate(table.columns):
        unnamed = not (table.names and table.names[index])
        # pandas and R write their row names under an empty name.
        row_names = index == 0 and bool(table.names)
        if unnamed and row_names and index not in left_out:
            _check_row_names(table)
        if unnamed and (row_names or pc.all(pc.equal(column, "")).as_py()):
            left_out.add(index)
    if not (indices := [n for n in range(len(table.columns)) if n not in left_out]):
        raise UserError("no column is left, once its ids and labels are taken out.")
    return label, indices


def _check_row_names(table: TextTable) -> None:
    """Refuses an unnamed first column of decimals, which may be data and not row names."""
    cells = table.columns[0]
    is_number = pc.match_substring_regex(cells, r"^([-+]?\d*[.,]?\d*([eE][-+]?\d+)?)$")
    decimals = cells.filter(pc.match_substring_regex(cells, r"[.,]\d*[1-9]"))
    if pc.all(is_number).as_py() and len(decimals):
        raise UserError(
            f"its first column has no name, and numbers such as {decimals[0]}. "
            "Name it, or leave it out with data.id_columns=1."
        )


def _column_index(table: TextTable, name: str | int, by_number: bool = True) -> int:
    text = str(name).strip()
    indices = [n for n, each in enumerate(table.names) if each == text]
    indices = indices or [n for n, each in enumerate(table.names) if each.lower() == text.lower()]
    if len(indices) == 1:
        return indices[0]
    if by_number and text.isdigit() and 1 <= int(text) <= len(table.columns):
        return int(text) - 1
    known = f"Its columns are {table.names!r:.300}." if table.names else "Give a number from 1."
    raise UserError(f"it has {len(indices) or 'no'} columns called {text!r}. {known}")


def _texts(table: TextTable, index: int) -> tuple[np.ndarray, Int[np.ndarray, " rows"]]:
    """Returns a column's different cells, tidied, and each row's position among them."""
    encoded = table.columns[index].combine_chunks().dictionary_encode()
    cells, positions = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
    if errors := [position for position, cell in enumerate(cells) if is_error(cell)]:
        raise _not_computed(table, index, int(np.argmax(positions == errors[0])))
    tidied = [unquoted(unicodedata.normalize("NFC", " ".join(cell.split()))) for cell in cells]
    return np.array(tidied), positions


def _labels(table: TextTable, index: int) -> np.ndarray:
    distinct, positions = _texts(table, index)
    if len(empty := np.flatnonzero((distinct == "")[positions])):
        raise UserError(f"line {table.lines[empty[0]]} has no label. Give it one.")
    whole = all(re.fullmatch(r"0|-?[1-9]\d{0,8}", label) for label in distinct)
    return (distinct.astype(int) if whole else distinct)[positions]


def _not_computed(table: TextTable, index: int, row: int) -> UserError:
    cell = table.columns[index][row].as_py()
    found = f"line {table.lines[row]} has {cell.removeprefix(f'{UNCOMPUTED} ')!r:.60}"
    if cell.startswith(UNCOMPUTED):
        return UserError(
            f"{found} in {_column_name(table, index)}, a formula with no value yet. "
            "Open the workbook in a spreadsheet program, and save it."
        )
    return UserError(f"{found} in {_column_name(table, index)}. Correct or remove that row.")


def _not_a_number(table: TextTable, index: int, row: int) -> UserError:
    cells, column = table.columns[index], _column_name(table, index)
    if is_error(cells[row].as_py()):
        return _not_computed(table, index, row)
    return UserError(
        f"line {table.lines[row]} has {cells[row].as_py()[:40]!r} in {column}, which is not a "
        "finite number like the others. Fix or empty that cell, or name the column in "
        "data.id_columns to leave it out, or in data.category_columns."
    )


def _refuse_ids(table: TextTable, indices: list[int], numbers: np.ndarray) -> None:
    for index, values in zip(indices, numbers.T, strict=True):
        name_matches = table.names and _ID_NAME.fullmatch(table.names[index])
        values = values[~np.isnan(values)]
        if name_matches and not np.any(values % 1) and len(np.unique(values)) == len(values) > 0:
            raise UserError(
                f"{_column_name(table, index)} looks like ids. {_HINT} If not, rename it."
            )


def _refuse_totals(table: TextTable, indices: list[int], numbers: np.ndarray) -> None:
    for column in (column for n, column in enumerate(table.columns) if n not in indices):
        for row in (0, len(numbers) - 1):
            name_matches = _SUMMARY_NAME.fullmatch(name := column[row].as_py())
            if name_matches and pc.sum(pc.equal(column, name)).as_py() == 1:
                raise UserError(f"line {table.lines[row]}, {name!r}, is not an example. Remove it.")
    # A row of totals may leave some columns empty.
    filled = np.nan_to_num(numbers[:, ~np.isnan(numbers[-1])])
    others, last = filled[:-1], filled[-1]
    beyond = np.abs(last) > np.abs(others).max(axis=0, initial=0)
    if len(others) > 2 and beyond.any() and np.allclose(last, others.sum(axis=0), rtol=1e-3):
        raise UserError(f"line {table.lines[-1]} is the total of the others. Remove that row.")


def _refuse_remarks(table: TextTable, numbers: np.ndarray) -> None:
    """A footnote or a subheading would otherwise be read as an example with empty cells."""
    for row in np.flatnonzero(np.isnan(numbers).all(axis=1)).tolist():
        filled = [text for column in table.columns if (text := column[row].as_py())]
        if len(filled) == 1 and len(table.columns) > 2:
            raise UserError(
                f"line {table.lines[row]} has only {filled[0][:60]!r}. Remove it if it is a "
                "remark, or write NA in its cells of numbers if it is an example."
            )


def _column_name(table: TextTable, index: int) -> str:
    return f"column {table.names[index]!r}" if table.names else f"column {index + 1}"
