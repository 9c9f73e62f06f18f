"""Samplers out of a finished workdir, with no need for its data."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from mmjax.data.dataset import Examples
from mmjax.data.sources import load_data
from mmjax.data.units import Units
from mmjax.errors import UserError, look_up
from mmjax.experiment.candidates import Candidate
from mmjax.experiment.config.loading import complete
from mmjax.experiment.correctors import CORRECTORS
from mmjax.experiment.frozen import flow_of_run
from mmjax.experiment.workdir import finished_results
from mmjax.fields import Batch
from mmjax.fitting import sliced_flow
from mmjax.fitting.bulk import draw_examples, even_batch_size, map_batches
from mmjax.fitting.progress import progress_bar
from mmjax.fitting.sliced import FLOW
from mmjax.fitting.sliced_flow import SlicedFlow
from mmjax.fitting.trials import Entry
from mmjax.randomness import sample_keys
from mmjax.sampling.sampler import Sampler
from mmjax.storage.samples import write_csv, write_npz, write_pngs


class _Saved(NamedTuple):
    name: str
    model: Sampler | SlicedFlow
    units: Units
    config: ConfigDict


def load(workdir: str | Path, *, row: str | None = None) -> Sampler | SlicedFlow:
    """Returns the sampler or sliced flow that a run chose, or that of another `row`."""
    return _open(Path(workdir).expanduser(), row).model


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
) -> int:
    """Writes samples in the data's units to a .npz, a .csv, or a folder of PNG images.

    A sliced flow that knows classes takes a `label`. One that inpaints needs `images`, a data
    source, and fills in all or `count` of them. Other runs draw 1,000 by default. Returns how
    many were written.
    """
    out = Path(out).expanduser()
    write = {".npz": write_npz, ".csv": write_csv, "": write_pngs}.get(
        "" if out.is_dir() else out.suffix.lower()
    )
    if write is None:
        raise UserError(f"Cannot write {out}. Give a .npz, a .csv, or a folder for PNG images.")
    if any(n is not None and n < 1 for n in (count, batch_size)) or not 0 <= seed < 2**32:
        raise UserError("count and batch size must be 1 or more, and seed from 0 to 2**32 - 1.")
    if out.is_dir() and any(out.iterdir()):
        raise UserError(f"The folder {out} is not empty. Give a new one.")
    if out.is_file() and not overwrite:
        raise UserError(f"{out} exists. Give another path, or pass --overwrite.")
    name, model, units, config = _open(Path(workdir).expanduser(), row)
    if write is write_pngs and not units.images:
        raise UserError("This run makes rows of numbers, not images. Give a .npz or a .csv.")
    if (images is None) == (config.method == "swf" and config.swf.task == "inpainting"):
        raise UserError("Give --images to a run that inpaints, and to no other.")
    if label is not None and not (isinstance(model, SlicedFlow) and model.space.labels):
        raise UserError("This run knows no classes, so it takes no --label.")
    given = None if images is None else _to_inpaint(images, units, config.data.crop)[:count]
    count = (count or 1_000) if given is None else len(given)
    key, batch_size = jax.random.key(seed), batch_size or config.batch_size
    if isinstance(model, Sampler):
        write(out, draw_examples(model, units, key, count, batch_size, name), count)
        return count

    if label is not None:
        label = look_up({str(known): known for known in model.space.labels}, str(label), "label")
    write(out, _sliced_examples(model, units, key, count, batch_size, label, given), count)
    return count


def _to_inpaint(source: str | Path, units: Units, crop: int) -> Examples:
    height, width, _ = units.shape
    images = load_data(source, image_size=height if height == width else None, crop=crop).examples
    # A folder of grey pictures is read with one channel, even for a flow of three.
    if images.shape[1:] not in (units.shape, (*units.shape[:2], 1)):
        raise UserError(f"This run inpaints images of shape {units.shape}, not {images.shape[1:]}.")
    return np.broadcast_to(images, (len(images), *units.shape))


def _sliced_examples(
    flow: SlicedFlow,
    units: Units,
    key: jax.Array,
    count: int,
    batch_size: int,
    label: Any,
    given: Examples | None,
) -> Iterator[Examples]:
    def draw(indices: jax.Array) -> Batch:
        keys = sample_keys(key, indices)
        if given is None:
            return flow.sample(keys, len(keys), labels=label)
        return flow.inpaint(keys, units.encode(given[np.asarray(indices)]), labels=label)

    size = even_batch_size(count, batch_size)
    with progress_bar("sliced flow", "samples", count) as bar:
        for batch in map_batches(draw, np.arange(count), batch_size=size):
            bar.update(len(batch))
            yield units.decode(batch)


def _open(workdir: Path, name: str | None) -> _Saved:
    results = finished_results(workdir)
    config, units = complete(results["config"]), Units.from_record(results["units"])
    row = look_up({row["name"]: row for row in results["rows"]}, name or results["chosen"], "row")
    folders = {name: workdir / "stages" / folder for name, folder in results["networks"].items()}
    if config.method == "swf":
        if not (path := folders[row["name"]] / FLOW).exists():
            raise UserError(
                f"This flow has no record, so its only samples are {workdir / row['samples']}. "
                "Run again with a higher swf.max_record_gb, or with the evaluation.count you need."
            )
        return _Saved(row["name"], sliced_flow.load(path), units, config)

    velocity = flow_of_run(workdir, results).flow.velocity()
    plan = tuple(Entry(**entry) for entry in row["corrections"])
    kinds = {entry.corrector for entry in plan}
    correctors = {k: CORRECTORS[k].load(config, k, units.shape, folders[k]) for k in kinds}
    candidate = Candidate(row["solver"], row["steps"], plan)
    return _Saved(row["name"], candidate.sampler(velocity, units.shape, correctors), units, config)
