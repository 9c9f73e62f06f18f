"""How a run models a table: its columns' transforms, its conditions, and its classes."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
from ml_collections import ConfigDict

from mmjax.data.columns import Column, OneHot, Quantiles, Rows, Standardised, Table
from mmjax.data.dataset import Source, Subset, in_batches
from mmjax.errors import UserError, explaining, look_up
from mmjax.experiment.context import is_conditional
from mmjax.experiment.workdir import RESULTS, finished_results
from mmjax.storage.paths import as_path
from mmjax.storage.samples import Categories

# That transforms are fitted to.
MOST_ROWS = 200_000
_MOST_DESCRIBED = 30

_log = logging.getLogger(__name__)


def transforms_columns(config: ConfigDict) -> bool:
    """Whether the run fits a transform to each column of rows. Other units come first."""
    data, flow = config.data, config.flow
    other_units = data.log1p or not data.standardise or flow.pretrained or flow.source
    return data.transform_columns and not other_units


def generate_labels(config: ConfigDict) -> None:
    """Makes the label column one of categories, unless the run is given each sample's class."""
    data, given_by_swf = config.data, config.method == "swf" and config.swf.task == "classes"
    if not data.label_column or given_by_swf or is_conditional(config, *config.correctors):
        return
    earlier = as_path(config.flow.pretrained)
    from_run = config.flow.pretrained and (earlier / RESULTS).is_file()
    if transforms_columns(config) or (from_run and "table" in finished_results(earlier)["units"]):
        data.category_columns, data.label_column = (*data.category_columns, data.label_column), ""
    else:
        _log.warning("Samples will have no %s. Set flow.conditional=true.", data.label_column)


def fit_table(config: ConfigDict, data: Source, train: Subset) -> Table:
    unbounded, given = (
        column_indices(key, config[key], data.columns, train.example_shape[0])
        for key in ("data.unbounded_columns", "data.condition_columns")
    )
    table = Table.fit(train.at_most(MOST_ROWS)[:], data.categories, unbounded, given)
    if not table.generated:
        raise UserError("data.condition_columns leaves no column to generate.")
    return table


def column_indices(key: str, asked: Sequence[str], names: Sequence[str], count: int) -> list[int]:
    """Finds columns by name, in any letter case, or without a header by number from 1."""
    index_of = {name: index for index, name in enumerate(column_names(names, count))}
    same_letters = {name.lower(): name for name in index_of} | {name: name for name in index_of}
    with explaining(f"Cannot use {key}"):
        texts = (str(each).strip() for each in asked)
        found = (same_letters.get(text, same_letters.get(text.lower(), text)) for text in texts)
        return sorted({look_up(index_of, name, "column") for name in found})


def column_names(names: Sequence[str], count: int) -> list[str]:
    return list(names) or [str(number) for number in range(1, count + 1)]


def check_untransformed(config: ConfigDict, name: str, data: Source) -> None:
    """Refuses what only a run that transforms its columns can model."""
    needs = {
        "data.condition_columns": config.data.condition_columns,
        "data.unbounded_columns": config.data.unbounded_columns,
        f"The text in {name}": data.categories,
        f"An empty cell in {name}": has_empty_cells(data.train.examples),
    }
    for what in (what for what, needed in needs.items() if needed):
        raise UserError(
            f"{what} needs rows with data.transform_columns=true, as in the config custom. That "
            "excludes data.log1p, data.standardise=false, flow.source, and a flow that was "
            "trained without it."
        )


def has_empty_cells(examples: np.ndarray) -> bool:
    return examples.ndim == 2 and any(np.isnan(batch).any() for batch in in_batches(examples))


def check_known(
    table: Table, rows: Rows, indices: Sequence[int], names: Sequence[str], categories: Categories
) -> None:
    """Refuses cells that the transforms have no coordinates for, and warns of any they clip."""
    names = column_names(names, len(table.columns))
    for index in indices:
        name, cells, (transform, has_empty) = names[index], rows[:, index], table.columns[index]
        if not has_empty and len(empty := np.flatnonzero(np.isnan(cells))):
            raise UserError(f"row {empty[0] + 1} has no {name}, which every training row has.")
        if isinstance(transform, Standardised):
            continue
        if categories and (texts := categories[index]):
            if len(unknown := np.flatnonzero(~table.columns[index].allows(cells))):
                known = ", ".join(texts[int(value)] for value in transform.values)
                raise UserError(f"the {name} of row {unknown[0] + 1} is none of: {known:.300}.")
            continue
        low, high = min(transform.values, default=np.inf), max(transform.values, default=-np.inf)
        if beyond := np.count_nonzero((cells < low) | (cells > high)):
            _log.warning(
                "In %d of %d rows, %s is beyond the training rows' %g to %g. It is taken as the "
                "nearer end, so results for those rows are unreliable.",
                *(beyond, len(cells), name, low, high),
            )


def describe_columns(table: Table, names: Sequence[str]) -> None:
    lines = [
        f"  {name}: {_description(column)}{', a condition' * (index in table.given)}"
        for index, (name, column) in enumerate(
            zip(column_names(names, len(table.columns)), table.columns, strict=True)
        )
    ]
    more = ["  and others"] * (len(lines) > _MOST_DESCRIBED)
    _log.info("Its columns are:\n%s", "\n".join(lines[:_MOST_DESCRIBED] + more))


def _description(column: Column) -> str:
    match column.transform:
        case OneHot(values):
            text = f"{len(values)} categories"
        case Quantiles(values, _, spikes) if len(spikes) == len(values):
            text = f"one of {len(values)} values"
        case Quantiles(values, decimals=decimals):
            kind = "whole numbers" if decimals is not None and decimals <= 0 else "numbers"
            text = f"{kind} from {values[0]:g} to {values[-1]:g}"
        case _:
            text = "any number"
    return text + ", or empty" * column.has_empty


def with_conditions(batches: Iterator[Rows], table: Table, conditions: Rows) -> Iterator[Rows]:
    """Fills in the given columns of samples. `conditions` has a whole row for each sample."""
    start, given = 0, list(table.given)
    for batch in batches:
        batch[:, given] = conditions[start : start + len(batch), given]
        start += len(batch)
        yield batch
