"""Samplers out of a finished workdir, with no need for its data."""

from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from mmjax.data.units import Units
from mmjax.errors import UserError, look_up
from mmjax.experiment.candidates import Candidate
from mmjax.experiment.config.loading import complete
from mmjax.experiment.correctors import design_of
from mmjax.experiment.frozen import flow_of_run
from mmjax.experiment.workdir import finished_results
from mmjax.fields import field_arguments
from mmjax.fitting.bulk import draw_examples
from mmjax.fitting.training import trained_weights
from mmjax.fitting.trials import Entry
from mmjax.sampling.sampler import Sampler
from mmjax.storage.samples import write_csv, write_npz, write_pngs


class _Saved(NamedTuple):
    name: str
    sampler: Sampler
    units: Units
    config: ConfigDict


def load(workdir: str | Path, *, row: str | None = None) -> Sampler:
    """Returns the sampler that a run chose, or that of another `row` of its results."""
    return _open(Path(workdir).expanduser(), row).sampler


def generate(
    workdir: str | Path,
    out: str | Path,
    *,
    count: int,
    seed: int = 0,
    row: str | None = None,
    batch_size: int | None = None,
    overwrite: bool = False,
) -> None:
    """Writes samples in the data's units to a .npz, a .csv, or a folder of PNG images."""
    out = Path(out).expanduser()
    write = {".npz": write_npz, ".csv": write_csv, "": write_pngs}.get(
        "" if out.is_dir() else out.suffix.lower()
    )
    if write is None:
        raise UserError(f"Cannot write {out}. Give a .npz, a .csv, or a folder for PNG images.")
    if count < 1 or not 0 <= seed < 2**32 or (batch_size is not None and batch_size < 1):
        raise UserError("count and batch size must be 1 or more, and seed from 0 to 2**32 - 1.")
    if out.is_dir() and any(out.iterdir()):
        raise UserError(f"The folder {out} is not empty. Give a new one.")
    if out.is_file() and not overwrite:
        raise UserError(f"{out} exists. Give another path, or pass --overwrite.")
    name, sampler, units, config = _open(Path(workdir).expanduser(), row)
    if write is write_pngs and not units.images:
        raise UserError("This run makes rows of numbers, not images. Give a .npz or a .csv.")
    key, batch_size = jax.random.key(seed), batch_size or config.batch_size
    write(out, draw_examples(sampler, units, key, count, batch_size, name), count)


def _open(workdir: Path, name: str | None) -> _Saved:
    results = finished_results(workdir)
    config, units = complete(results["config"]), Units.from_record(results["units"])
    row = look_up({row["name"]: row for row in results["rows"]}, name or results["chosen"], "row")
    velocity = flow_of_run(workdir, results).flow.velocity()

    plan, correctors = tuple(Entry(**entry) for entry in row["corrections"]), {}
    for kind in {entry.corrector for entry in plan}:
        design, folder = design_of(config, kind), workdir / "stages" / results["networks"][kind]
        weights = trained_weights(design.net, field_arguments(units.shape), folder)
        correctors[kind] = design.with_weights(weights)
    candidate = Candidate(row["solver"], row["steps"], plan)
    return _Saved(row["name"], candidate.sampler(velocity, units.shape, correctors), units, config)
