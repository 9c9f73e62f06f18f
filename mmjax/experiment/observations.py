"""The values of the condition columns that `generate` draws samples for."""

import csv
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mmjax.data.columns import Rows
from mmjax.data.reading import reading_options
from mmjax.data.sources import read_source
from mmjax.errors import UserError, explaining
from mmjax.experiment.saved import SavedRun
from mmjax.experiment.tables import check_known, column_indices, column_names

type Given = str | Path | Mapping[str, object]


def read_observations(given: Given | None, run: SavedRun) -> Rows | None:
    """Returns whole rows, in which only the condition columns are filled. None if it has none."""
    table = run.units.table
    if not (table and table.given):
        if given is not None:
            raise UserError("--given and --observation are for a run with data.condition_columns.")
        return None
    every_name = column_names(run.columns, len(table.columns))
    names = [every_name[index] for index in table.given]
    if given is None:
        raise UserError(
            f"This run is conditioned on {', '.join(names)}. Give a table of their values with "
            f"--given=FILE, or one value of each with --observation {names[0]}=VALUE."
        )
    categories = [run.categories[index] for index in table.given if run.categories]
    if isinstance(given, Mapping):
        cells = _typed_cells(given, names, categories)
    else:
        options = reading_options(run.config.data) | {"categories": categories, "every_row": True}
        options["columns"] = names if run.columns else [""] * len(names)
        cells = read_source(given, **options).train.examples
    if cells.shape[1:] != (len(names),):
        raise UserError(f"{given} must have the columns {', '.join(names)}, not {cells.shape[1:]}.")
    rows = np.full((len(cells), len(table.columns)), np.nan, np.float32)
    rows[:, table.given] = cells
    with explaining("Cannot use those observations"):
        check_known(table, rows, table.given, run.columns, run.categories)
    return rows


def _typed_cells(
    observation: Mapping[str, object], names: list[str], categories: list[Sequence[str]]
) -> Rows:
    """Reads the values as a table's cells, so that they mean what they would in a file."""
    indices = [column_indices("--observation", [key], names, len(names))[0] for key in observation]
    if sorted(indices) != list(range(len(names))):
        raise UserError(f"An observation needs one value for each of {', '.join(names)}.")
    with tempfile.TemporaryDirectory() as folder, explaining("Cannot use that observation"):
        with (path := Path(folder, "observation.csv")).open("w", encoding="utf-8") as file:
            header = [names[index] for index in indices]
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows([header, observation.values()])
        options = {"header": "yes", "columns": names, "categories": categories, "every_row": True}
        return read_source(path, **options).train.examples
