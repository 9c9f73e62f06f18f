"""The two files of an export. Writing them needs neither PyTorch nor diffusers."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mmjax.errors import UserError
from mmjax.export.extraction import adapter, extract_table, read_calls
from mmjax.flows.flow import Flow
from mmjax.sampling.sampler import Sampler
from mmjax.solvers.adams_bashforth import FittedAdamsBashforth
from mmjax.storage.files import atomic_write
from mmjax.storage.paths import as_path

type Folder = str | Path

# By this entry an earlier export's files are known.
_MARK = {"_class_name": "DiffusersScheduler"}


def export_sampler(sampler: Sampler, folder: Folder) -> None:
    paths, pipeline = check_folder(folder), sampler.flow.pipeline
    # With the stock scheduler's settings, any scheduler's from_config can take this one's config.
    # It passes over the names that start with an underscore.
    config = {
        **(pipeline.scheduler_config if pipeline else {}),
        "_stock_scheduler": pipeline.scheduler if pipeline else None,
        "_table": extract_table(sampler).record(),
    }
    for path, content in zip(paths, [config, plain_schedules(sampler)], strict=True):
        with atomic_write(path) as file:
            file.write(json.dumps(_MARK | content, indent=2).encode() + b"\n")


def check_folder(folder: Folder) -> list[Path]:
    """Returns the paths of an export's files, unless they would replace other files."""
    folder = as_path(folder)
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give export a folder.")
    paths = [folder / "scheduler_config.json", folder / "schedule.json"]
    for path in paths:
        if path.exists() and not _is_exported(path):
            raise UserError(f"{path} is not from an export, so it is kept. Give another folder.")
    return paths


def plain_schedules(sampler: Sampler) -> dict[str, Any]:
    """Returns the lists for each solver: the best that a search found, or else the sampler's."""
    own = sampler.solver if isinstance(sampler.solver, str) else type(sampler.solver).__name__
    # A fitted solver's times are of no use without its weights and its start.
    fitted = isinstance(sampler.solver, FittedAdamsBashforth)
    grids = {**({} if fitted else {own: sampler.grid}), **sampler.plain_times}
    return {name: _lists(sampler.flow, np.asarray(grid, float)) for name, grid in grids.items()}


def _lists(flow: Flow, grid: np.ndarray) -> dict[str, Any]:
    """Returns a timestep for each step, and a sigma for each step and for the end."""
    pipeline = flow.pipeline
    adapt, starts = adapter(flow), grid[:-1]
    if pipeline and pipeline.time_range:
        # These sigmas are noise over signal, which is infinite at t = 0. That step starts from
        # the time that the network is asked about, unless that is beyond the next step's.
        known = np.linspace(*pipeline.time_range, 4096)
        first, *table = (call.timestep for call in read_calls(adapt, [0, *known]))
        stand_in = known[np.argmin(np.abs(np.array(table) - first))]
        starts = np.where((starts == 0) & (stand_in < grid[1]), stand_in, starts)
        starts = np.unique(starts.clip(*pipeline.time_range))
        times = np.append(starts, grid[-1])
        sigmas = (1 - times) / times
    else:
        sigmas = 1 - grid
    timesteps = [call.timestep for call in read_calls(adapt, starts)]
    if pipeline and "beta_start" in pipeline.scheduler_config and pipeline.time_range:
        timesteps = [round(timestep) for timestep in timesteps]
    return {"timesteps": timesteps, "sigmas": sigmas.tolist()}


def _is_exported(path: Path) -> bool:
    try:
        return _MARK.items() <= json.loads(path.read_text()).items()
    except (OSError, ValueError, AttributeError):
        return False
