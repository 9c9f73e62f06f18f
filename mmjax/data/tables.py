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
from mmjax.data.table_checks import LEAVE_OUT, refuse_ids, refuse_remarks, refuse_totals
from mmjax.data.table_text import TextTable, read_text_table
from mmjax.errors import UserError, explaining
from mmjax.storage.samples import unquoted

_CELLS_EXAMINED, _MOST_CATEGORIES = 5_000, 100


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
        if not reading.every_row:
            refuse_ids(table, numeric, numbers)
            refuse_totals(table, numeric, numbers)
            refuse_remarks(table, numeric, known)
    for index, names in known.items():
        distinct, positions = _texts(table, index)
        with explaining(f"in {table.column_name(index)}"):
            found, categories[index] = category_indices(distinct.tolist(), names)
        cells[:, index] = found[positions]
    labels = None if label is None else _labels(table, label)
    shown = [table.column_name(index) for index in indices]
    return Source(
        as_dataset(cells[:, indices], labels, names=shown, allow_empty=True),
        columns=tuple(table.names[n] for n in indices if table.names),
        categories=tuple(categories.get(n, ()) for n in indices if categories),
        label_column=table.names[label] if table.names and label is not None else "",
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
        if len(distinct := cells.unique()) > min(_MOST_CATEGORIES, len(cells) / 2):
            raise UserError(
                f"{table.column_name(index)} is not numbers: it has {len(distinct):,} different "
                f"texts, such as {distinct[0].as_py()[:40]!r}. {LEAVE_OUT} To generate those, "
                "name it in data.category_columns."
            )
    return {index: () for index in indices if index in asked or index in found}


def _is_text(cells: pa.ChunkedArray) -> bool:
    """Counts each different cell once, so that a frequent mark such as "-" can't decide it."""
    distinct = cells[:: -(-len(cells) // _CELLS_EXAMINED)].unique()
    some = distinct.filter(pc.invert(_are_empty(distinct)))[:_MOST_CATEGORIES].to_pylist()
    are_numbers = [looks_like_a_number(cell) for cell in some if not is_error(cell)]
    return 2 * sum(are_numbers) < len(are_numbers)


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
        empty = pc.equal(column, "")
        if unnamed and (row_names or pc.all(empty).as_py()):
            left_out.add(index)
        elif unnamed and table.names and index not in left_out and pc.any(empty).as_py():
            raise UserError(
                f"column {index + 1} has no name, and may hold notes. Name it, or leave it out "
                f"with data.id_columns={index + 1}."
            )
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
            f"{found} in {table.column_name(index)}, a formula with no value yet. "
            "Open the workbook in a spreadsheet program, and save it."
        )
    return UserError(f"{found} in {table.column_name(index)}. Correct or remove that row.")


def _not_a_number(table: TextTable, index: int, row: int) -> UserError:
    cells, column = table.columns[index], table.column_name(index)
    if is_error(cells[row].as_py()):
        return _not_computed(table, index, row)
    return UserError(
        f"line {table.lines[row]} has {cells[row].as_py()[:40]!r} in {column}, which is not a "
        "finite number like the others. Fix or empty that cell, or name the column in "
        "data.id_columns to leave it out, or in data.category_columns."
    )
