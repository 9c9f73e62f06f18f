"""`generate`: a finished run's samples, as files."""

from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mmjax.data.classes import by_name
from mmjax.data.dataset import Examples
from mmjax.errors import UserError, look_up
from mmjax.experiment.saved import SavedRun, open_run, read_examples
from mmjax.fields import Batch, Field
from mmjax.randomness import sample_keys
from mmjax.sampling.sampler import Sampler
from mmjax.storage.paths import as_path
from mmjax.storage.samples import write_csv, write_npz, write_pngs
from mmjax.training.batching import draw_examples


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
    flow: Field | str | None = None,
) -> int:
    """Writes samples of a finished run, in the data's units. This is the command `mmjax generate`.

    Args:
        workdir: The run, or a folder that `share` wrote.
        out: A .npz or .csv file, or a new folder for PNG images.
        count: How many. The default is 1,000, or all of `images`, `source` or the held-out points.
        seed: The seed of the noise.
        row: The name of a row in results.json. The default is the sampler that the run chose.
        batch_size: The most samples that are solved at once. The default is the run's.
        overwrite: Replace an existing file.
        label: The class to generate, for a run that knows classes.
        images: A data source to fill in, for a sliced flow that inpaints.
        source: A data source to start from, in its order, for a flow between two data sets.
        flow: Your own flow again, as a velocity or as `module:function`, if the run used one.

    Returns:
        The number of samples that were written.

    Example:
        >>> mmjax.generate("runs/digits", "samples.npz", count=1_000)  # doctest: +SKIP
        1000
    """
    out = as_path(out)
    suffix = "" if out.is_dir() else out.suffix.lower()
    write = {".npz": write_npz, ".csv": write_csv, "": write_pngs}.get(suffix)
    if write is None:
        raise UserError(f"Cannot write {out}. Give a .npz, a .csv, or a folder for PNG images.")
    if any(n is not None and n < 1 for n in (count, batch_size)) or not 0 <= seed < 2**32:
        raise UserError("count and batch size must be 1 or more, and seed from 0 to 2**32 - 1.")
    if out.is_dir() and any(out.iterdir()):
        raise UserError(f"The folder {out} is not empty. Give a new one.")
    if out.is_file() and not overwrite:
        raise UserError(f"{out} exists. Give another path, or pass --overwrite.")
    run = open_run(as_path(workdir), row, flow)
    if write is write_pngs and not run.units.images:
        raise UserError("This run makes floats, not images. Give a .npz or a .csv.")
    if (images is None) == (run.config.method == "swf" and run.config.swf.task == "inpainting"):
        raise UserError("Give --images to a run that inpaints, and to no other.")
    if source is not None and not run.config.flow.source:
        raise UserError("--source is for a flow that starts from a data set.")
    named = source if images is None else images
    given = None if named is None else read_examples(named, run).examples[:count]
    count = _count(run, count) if given is None else len(given)
    draw = _drawer(run, jax.random.key(seed), label, given)
    batches = draw_examples(draw, run.units, count, batch_size or run.config.batch_size, run.name)
    write(out, batches, count, run.columns, overwrite)
    return count


def _count(run: SavedRun, count: int | None) -> int:
    points = run.model.source.points if isinstance(run.model, Sampler) else None
    if points is None:
        return count or 1_000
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


def _drawer(
    run: SavedRun, key: PRNGKeyArray, label: object, given: Examples | None
) -> Callable[[jax.Array], Batch]:
    """Returns the function from samples' numbers to those samples."""
    model = run.model
    known = run.classes.labels if run.classes else []
    labels = known if isinstance(model, Sampler) else model.space.labels
    number = None
    if label is not None:
        if not labels:
            remedy = " Name a guided one with --row." * ("guidance" in run.config.correctors)
            raise UserError(f"The row {run.name} knows no classes, so it takes no --label.{remedy}")
        number = labels.index(look_up(by_name(labels, run.label_names), str(label), "label"))

    def draw(indices: jax.Array) -> Batch:
        keys = sample_keys(key, indices)
        x = None if given is None else run.units.encode(given[np.asarray(indices)])
        if isinstance(model, Sampler):
            cond = None if number is None else np.full(len(indices), number, np.int32)
            if x is None:
                return model.draw(key, indices, cond)
            return model.from_noise(model.flow.encode(x), keys)
        asked = None if number is None else labels[number]
        if x is None:
            return model.sample(keys, len(keys), labels=asked)
        return model.inpaint(keys, x, labels=asked)

    return draw
