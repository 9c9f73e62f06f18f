"""The stage of the sliced corrector."""

from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from ml_collections import ConfigDict

from mmjax.correctors.sliced import fit_transport, sliced_displacement
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.marginals import corrected_steps, marginal_inputs, marginals
from mmjax.experiment.workdir import stage, stage_folder
from mmjax.fields import Field
from mmjax.sliced.pyramid import as_grid, level_stages
from mmjax.sliced.stage import Points
from mmjax.sliced.transport import MapOptions
from mmjax.solvers.integrate import time_grid
from mmjax.storage.sliced import read_stages, write_stages
from mmjax.training.marginals import Marginals
from mmjax.training.progress import progress_bar

_SIDES = ("forward", "backward")
# Each marginal is held in memory while it is fitted to.
_MOST_PATHS = 50_000


def sliced_needs(run: Context, flow: str, name: str, classes: int) -> tuple[str, ...]:
    folder = stage_folder(run.workdir, name, _inputs(run, flow, name))
    finished = all(_file(folder, step).exists() for step in corrected_steps(run.config, name))
    return () if finished else _SIDES


def fit_sliced(run: Context, flow: Trained, name: str, classes: int) -> Trained:
    section, steps, shape = run.config[name], corrected_steps(run.config, name), run.units.shape
    folder = stage(run.workdir, name, inputs := _inputs(run, flow.name, name))
    particles = min(inputs["marginals"]["forward"]["count"], _MOST_PATHS)
    stages = level_stages(as_grid(shape), section.windows, section.directions, particles)

    left = [(index, step) for index, step in enumerate(steps) if not _file(folder, step).exists()]
    both = [marginals(run, flow, side, steps, bool(classes)) for side in _SIDES if left]
    with progress_bar(name, "directions", len(left) * sum(s.directions for s in stages)) as bar:
        for index, step in left:
            forward, backward = (_points(side, index) for side in both)
            seed = run.seed(name), step
            options = MapOptions(section.knots, adaptive=not run.units.images)
            legs, _ = fit_transport(
                forward, backward, stages, seed, options=options, on_step=bar.update
            )
            write_stages(_file(folder, step), legs, shape)
    return Trained(load_sliced(run.config, name, classes, shape, folder), folder, name)


def load_sliced(
    config: ConfigDict, name: str, classes: int, shape: tuple[int, ...], folder: Path
) -> Field:
    steps = corrected_steps(config, name)
    times = jnp.asarray(time_grid(config.sampler.steps)[np.array(steps)])
    return Partial(sliced_displacement, times, [read_stages(_file(folder, n))[0] for n in steps])


def _inputs(run: Context, flow: str, name: str) -> dict[str, Any]:
    steps = corrected_steps(run.config, name)
    sides = {side: marginal_inputs(run, flow, side, steps) for side in _SIDES}
    settings = {key: run.config[name][key] for key in ("directions", "windows", "knots")}
    return settings | {"marginals": sides}


def _points(side: Marginals, time: int) -> Points:
    paths = np.arange(min(side.store.paths, _MOST_PATHS))
    classes = None if side.classes is None else jnp.asarray(side.classes[paths])
    return Points(jnp.asarray(side.read(np.full_like(paths, time), paths)), classes)


def _file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.safetensors"
