"""`generate`: a finished run's samples, as files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PRNGKeyArray

from mmjax.data.classes import by_name
from mmjax.data.dataset import Examples
from mmjax.errors import UserError, look_up
from mmjax.experiment.observations import Given, read_observations
from mmjax.experiment.saved import SavedRun, open_run, read_examples
from mmjax.experiment.tables import with_conditions
from mmjax.fields import Batch, Field
from mmjax.randomness import sample_keys
from mmjax.sampling.sampler import Sampler
from mmjax.storage.paths import as_path
from mmjax.storage.samples import write_csv, write_npz, write_pngs
from mmjax.training.batching import draw_examples

_COUNT = 1_000


def generate(
    workdir: str | Path,
    out: str | Path,
    *,
    count: int | None = None,
    seed: int = 0,
    row: str | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
    label: object = None,
    images: str | Path | None = None,
    source: str | Path | None = None,
    given: Given | None = None,
    flow: Field | str | None = None,
) -> int:
    """Writes samples of a finished run, in the data's units. This is the command `mmjax generate`.

    Args:
        workdir: The run, or a folder that `share` wrote.
        out: A .npz or .csv file, or a new folder for PNG images.
        count: How many. The default is 1,000, or all of `images`, `source` or the held-out points.
            With `given`, it is the number for each observation: by default 1,000 for a single one,
            and otherwise 1.
        seed: The seed of the noise.
        row: The name of a row in results.json. The default is the sampler that the run chose.
        batch_size: The most samples that are solved at once. The default is the run's.
        overwrite: Replace an existing file.
        label: The class to generate, for a run that knows classes.
        images: A data source to fill in, for a sliced flow that inpaints.
        source: A data source to start from, in its order, for a flow between two data sets.
        given: For a run with `data.condition_columns`: a table of their values, with an observation
            in each row, or a dict with one value for each of those columns.
        flow: Your own flow again, as a velocity or as `module:function`, if the run used one.

    Returns:
        The number of samples that were written.

    Example:
        >>> mmjax.generate("runs/digits", "samples.npz", count=1_000)  # doctest: +SKIP
        1000
    """
    out = as_path(out)
    suffix = "" if out.is_dir() else out.suffix.lower()
    if suffix not in (".npz", ".csv", ""):
        raise UserError(f"Cannot write {out}. Give a .npz, a .csv, or a folder for PNG images.")
    if any(n is not None and n < 1 for n in (count, batch_size)) or not 0 <= seed < 2**32:
        raise UserError("count and batch size must be 1 or more, and seed from 0 to 2**32 - 1.")
    if out.is_dir() and any(out.iterdir()):
        raise UserError(f"The folder {out} is not empty. Give a new one.")
    if out.is_file() and not overwrite:
        raise UserError(f"{out} exists. Give another path, or pass --overwrite.")
    run = open_run(as_path(workdir), row, flow)
    if not suffix and not run.units.images:
        raise UserError("This run makes floats, not images. Give a .npz or a .csv.")
    if (images is None) == (run.config.method == "swf" and run.config.swf.task == "inpainting"):
        raise UserError("Give --images to a run that inpaints, and to no other.")
    if source is not None and not run.config.flow.source:
        raise UserError("--source is for a flow that starts from a data set.")
    named = source if images is None else images
    starts = None if named is None else read_examples(named, run).examples[:count]
    if (observations := read_observations(given, run)) is not None:
        each = count or (_COUNT if len(observations) == 1 else 1)
        count = len(observations := observations.repeat(each, axis=0))
    count, key = _count(run, count) if starts is None else len(starts), jax.random.key(seed)
    classes = _class_indices(run, key, label, count)
    cond = classes if observations is None else run.units.conditions(observations)
    draw = _drawer(run, key, cond, starts)
    batches = draw_examples(draw, run.units, count, batch_size or run.config.batch_size, run.name)
    if run.units.table and observations is not None:
        batches = with_conditions(batches, run.units.table, observations)
    if suffix == ".npz":
        categories = run.categories if run.units.table else None
        labels = None if classes is None else np.array(_labels(run))[classes]
        write_npz(out, batches, count, run.columns, overwrite, categories=categories, labels=labels)
    elif suffix == ".csv":
        _write_csv(run, out, batches, count, classes, overwrite)
    else:
        write_pngs(out, batches, count)
    return count


def _count(run: SavedRun, count: int | None) -> int:
    points = run.model.source.points if isinstance(run.model, Sampler) else None
    if points is None:
        return count or _COUNT
    if not len(points):
        raise UserError(
            "This flow starts from a data set, and was shared without it. Give points to start "
            "from with --source, or share the run with --with-data."
        )
    if count and count > len(points):
        raise UserError(
            f"This run holds {len(points):,} points to start from, and more samples would repeat "
            "them. Lower --count, or give others with --source."
        )
    return count or len(points)


def _class_indices(
    run: SavedRun, key: PRNGKeyArray, label: object, count: int
) -> Int[np.ndarray, " count"] | None:
    """Returns each sample's class, as an index into `_labels`, if the run knows classes."""
    if not (labels := _labels(run)):
        if label is not None:
            remedy = " Name a guided one with --row." * ("guidance" in run.config.correctors)
            raise UserError(f"The row {run.name} knows no classes, so it takes no --label.{remedy}")
        return None
    if label is not None:
        asked = look_up(by_name(labels, run.label_names), str(label), "label")
        return np.full(count, labels.index(asked), np.int32)
    if isinstance(run.model, Sampler):
        return np.asarray(run.model.source.cond(key, count))
    return np.asarray(run.model.space.draw_classes(sample_keys(key, np.arange(count))))


def _labels(run: SavedRun) -> list[Any]:
    if isinstance(run.model, Sampler):
        return run.classes.labels if run.classes else []
    return list(run.model.space.labels)


def _drawer(
    run: SavedRun, key: PRNGKeyArray, cond: np.ndarray | None, starts: Examples | None
) -> Callable[[jax.Array], Batch]:
    """Returns the function from samples' numbers to those samples. `cond` has a row for each."""
    model = run.model

    def draw(indices: jax.Array) -> Batch:
        keys, rows = sample_keys(key, indices), np.asarray(indices)
        x = None if starts is None else run.units.encode(starts[rows])
        if isinstance(model, Sampler):
            if x is None:
                return model.draw(key, indices, None if cond is None else cond[rows])
            return model.from_noise(model.flow.encode(x), keys)
        asked = None if cond is None else np.array(_labels(run))[cond[rows]]
        if x is None:
            return model.sample(keys, len(keys), labels=asked)
        return model.inpaint(keys, x, labels=asked)

    return draw


def _write_csv(
    run: SavedRun,
    out: Path,
    batches: Iterator[Examples],
    count: int,
    classes: np.ndarray | None,
    overwrite: bool,
) -> None:
    """A table's label column comes last, or without a header in its place in the table."""
    columns, categories, name = list(run.columns), list(run.categories), run.label_column
    if classes is not None and name:
        (width,), names = run.units.shape, list(map(str, _labels(run)))
        place = width if columns else min(int(name) - 1, width)
        columns += [name] * bool(columns)
        categories = categories or [()] * width
        categories.insert(place, names)
        batches = _with_column(batches, place, classes)
    write_csv(out, batches, count, columns, overwrite, categories=categories)


def _with_column(batches: Iterator[Examples], place: int, cells: np.ndarray) -> Iterator[Examples]:
    for batch in batches:
        yield np.insert(batch, place, cells[: len(batch)], axis=1)
        cells = cells[len(batch) :]
