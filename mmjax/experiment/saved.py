"""Samplers out of a finished workdir, with no need for its data."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from mmjax.data.calibration import Calibration
from mmjax.data.classes import ClassList, are_indices, by_name, name_of
from mmjax.data.dataset import Dataset
from mmjax.data.reading import columns_like, images_like, reading_options
from mmjax.data.sources import read_source
from mmjax.data.splits import load_split
from mmjax.data.units import Units
from mmjax.errors import UserError, explaining, look_up
from mmjax.experiment.config.loading import complete
from mmjax.experiment.context import class_count, is_conditional, taking_classes
from mmjax.experiment.correctors import build_corrector, stored_params
from mmjax.experiment.flow import as_sampled
from mmjax.experiment.pretrained import flow_of_run, needless_flow, state_shape, stored_classes
from mmjax.experiment.search import IMPROVED
from mmjax.experiment.tables import check_known, has_empty_cells
from mmjax.experiment.workdir import SAMPLER, SOURCE, finished_results
from mmjax.fields import Field
from mmjax.flows.flow import as_flow
from mmjax.pretrained.families import UserFlow
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.result import load_improved
from mmjax.storage.paths import as_path
from mmjax.storage.samples import read_npz
from mmjax.swf import model as sliced_flow
from mmjax.swf.fitting import FLOW
from mmjax.swf.model import SlicedFlow


class SavedRun(NamedTuple):
    """One row's model. A sampler has `classes` if it can be asked for one."""

    name: str
    model: Sampler | SlicedFlow
    units: Units
    config: ConfigDict
    columns: tuple[str, ...]
    label_names: tuple[str, ...]
    classes: ClassList | None = None
    categories: Sequence[Sequence[str]] = ()
    label_column: str = ""


def load(
    workdir: str | Path,
    velocity: Field | str | None = None,
    *,
    row: str | None = None,
    check_flow: bool = True,
) -> Sampler | SlicedFlow:
    """Opens a saved sampler, or the sampler that a finished run chose.

    Args:
        workdir: A finished run, a folder that `share` wrote, or the file of a saved sampler.
        velocity: Your own flow, or the `module:function` that returns it. A saved sampler needs
            it, and so does a run whose flow is a function: no file chooses code to run.
        row: The name of another row in results.json, to open that sampler.
        check_flow: Refuse a velocity whose outputs are not those that the sampler was fitted to.

    Returns:
        A `Sampler`, whose samples are in the flow's units, or for a run of a sliced flow its
        `SlicedFlow`.

    Example:
        >>> sampler = mmjax.load("runs/digits")  # doctest: +SKIP
        >>> sampler = mmjax.load("sampler.safetensors", velocity)  # doctest: +SKIP
    """
    path = as_path(workdir)
    if not path.exists():
        raise UserError(f"There is no saved sampler and no finished run at {path}.")
    if not path.is_file():
        return open_run(path, row, velocity, check_flow=check_flow).model
    if velocity is None or row:
        raise UserError(f"Cannot load {path}. Give a saved sampler with its velocity, and no row.")
    return load_improved(path, UserFlow.given(velocity).field, check_flow)


def open_run(
    workdir: Path,
    name: str | None = None,
    flow: Field | str | None = None,
    *,
    first_row: bool = False,
    check_flow: bool = True,
) -> SavedRun:
    """Opens the row of this `name`, or else the chosen one or the first, which is uncorrected."""
    results = finished_results(workdir)
    config, units = complete(results["config"]), Units.from_record(results["units"])
    columns, names = (tuple(results.get(key, ())) for key in ("columns", "label_names"))
    of_table = results.get("categories", ()), results.get("label_column", config.data.label_column)
    name = name or (results["rows"][0]["name"] if first_row else results["chosen"])
    row = look_up({row["name"]: row for row in results["rows"]}, name, "row")
    folders = {name: workdir / "stages" / folder for name, folder in results["networks"].items()}
    if config.method == "swf":
        if flow is not None:
            raise needless_flow(workdir)
        if not (path := folders[row["name"]] / FLOW).exists():
            raise UserError(
                f"This flow has no record, so its only samples are {workdir / row['samples']}. "
                "Run again with a higher swf.max_record_gb, or with the evaluation.count you need."
            )
        return SavedRun(
            row["name"], sliced_flow.load(path), units, config, columns, names, None, *of_table
        )

    if "calibration" in row:
        units = replace(units, calibration=Calibration(**row["calibration"]))
    velocity = as_sampled(config, flow_of_run(workdir, results, flow, check_flow).flow)
    spec, shape = SamplerSpec.from_record(row), state_shape(results)
    used = {each.corrector for each in spec.corrections}
    classes = stored_classes(results) if is_conditional(config, *used) else None
    velocity, correctors = taking_classes(config, velocity, bool(classes)), {}
    for kind in used & set(folders):
        count = class_count(config, kind, classes)
        params = stored_params(config, kind, count, shape, folders[kind])
        correctors[kind] = build_corrector(config, kind, params, velocity)
    if used - set(folders):
        found = load_improved(folders["improve"] / SAMPLER, velocity, check_flow).correctors
        correctors |= {n: found[n.removeprefix(f"{IMPROVED}_")] for n in used - set(folders)}
    points = np.zeros((0, *shape), np.float32) if config.flow.source else None
    if "source" in folders:
        points = as_flow(velocity).encode(units.encode(read_npz(folders["source"] / SOURCE)))
    # A workdir keeps none of the conditions' values, so the caller must give them.
    given = np.zeros((0, units.condition_width), np.float32) if units.condition_width else None
    source = SourceDistribution(points, classes.population() if classes else given)
    sampler = spec.build(velocity, shape, source, correctors)
    return SavedRun(name, sampler, units, config, columns, names, classes, *of_table)


def read_examples(source: str | Path, run: SavedRun, split: str | None = None) -> Dataset:
    """Reads a data source as examples of the run's shape."""
    shape = run.units.shape
    options: dict[str, Any] = reading_options(run.config.data)
    options["columns"] = columns_like(run.columns, shape)
    options["categories"] = run.categories
    options["images"] = images_like(run.units.images, shape)
    if run.units.images:
        options |= {"image_size": shape[0] if shape[0] == shape[1] else 0, "max_side": 0}
    found = read_source(source, **options)
    # Without a copy where it can be, since only its first rows may be wanted.
    fraction = run.config.data.validation_fraction
    examples, labels = load_split(found, split, fraction) if split or found.test else found.train
    if run.classes and labels is not None:
        labels = _as_the_run_labels(labels, found.label_names, run.classes, run.label_names)
    if not run.units.table and has_empty_cells(examples):
        raise UserError(f"{source} has empty cells, which this run doesn't model. Fill them.")
    # A folder of grey images is read with one channel, even for a flow of three.
    if examples.shape[1:] not in (shape, (*shape[:2], 1) if run.units.images else shape):
        raise UserError(f"This run takes examples of shape {shape}, not {examples.shape[1:]}.")
    if run.units.table:
        with explaining(f"Cannot use {source}"):
            check_known(run.units.table, examples, range(shape[0]), run.columns, run.categories)
    return Dataset(np.broadcast_to(examples, (len(examples), *shape)), labels)


def _as_the_run_labels(
    labels: np.ndarray, names: Sequence[str], classes: ClassList, run_names: Sequence[str]
) -> np.ndarray:
    """A folder numbers its classes by their places, so they are matched by name."""
    if not (names or run_names):
        return labels
    known = by_name(classes.labels, run_names)
    unnamed = not run_names and are_indices(list(known))
    if unnamed and len(names) == len(known) and set(names) != set(known):
        return labels
    labels = labels.astype(int) if labels.dtype.kind == "f" else labels
    return np.array([look_up(known, name_of(label, names), "class") for label in labels])
