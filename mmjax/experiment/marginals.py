"""The marginals stage."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from mmjax.data.batches import examples_at, rows_at
from mmjax.experiment.context import Context, Trained, base_spec
from mmjax.experiment.workdir import in_use
from mmjax.solvers.integrate import time_grid
from mmjax.storage.marginal_store import MarginalStore, filled_paths
from mmjax.training.marginals import Ends, Marginals, fill_store


def marginal_inputs(run: Context, flow: str, side: str, steps: tuple[int, ...]) -> dict[str, Any]:
    """Returns what the "backward" or "forward" marginals at the grid's `steps` depend on."""
    return {
        "flow": flow,
        "solver": run.config.sampler.solver,
        "steps": run.config.sampler.steps,
        "at_steps": steps,
        "count": _path_count(run, side),
    } | in_use(interpolated=_interpolated(run, side))


def store_inputs(
    run: Context,
    flow: str,
    side: str,
    steps: tuple[int, ...],
    planned: Sequence[dict[str, Any]] = (),
) -> dict[str, Any]:
    """Returns the inputs of the store that serves those marginals.

    That is the one of fewest times that is finished or `planned`, and else a new one.
    """
    inputs, needed = marginal_inputs(run, flow, side, steps), _needed_steps(run, side, steps)
    inputs.pop("interpolated", None)
    finished = [
        earlier
        for earlier in run.store.earlier_inputs(side)
        if filled_paths(run.store.find(side, earlier).folder) == earlier["count"]
    ]
    enough = (
        tuple(other["at_steps"])
        for other in [*finished, *planned]
        if other == inputs | {"at_steps": other["at_steps"]}
        and set(needed) <= set(other["at_steps"])
    )
    return inputs | {"at_steps": min(enough, key=len, default=needed)}


def marginals(
    run: Context, flow: Trained, side: str, steps: tuple[int, ...], labelled: bool
) -> Marginals:
    """Returns those marginals, solving whatever is not yet stored."""
    config, inputs = run.config, store_inputs(run, flow.name, side, steps)
    stored, count = inputs["at_steps"], inputs["count"]
    folder = run.store.stage(side, inputs, announce=True).folder
    store = MarginalStore(folder, (len(stored), count, *run.shape))

    paths = PathEnds(run, side, count)
    sampler = run.sampler(base_spec(config), flow, paths.source)
    backwards = side == "backward"
    fill_store(store, sampler, paths, stored, backwards=backwards, batch_size=config.batch_size)
    times = np.asarray(time_grid(config.sampler.steps))[list(steps)]
    classes = paths.classes if labelled else None
    columns = np.searchsorted(stored, _needed_steps(run, side, steps))
    return Marginals(store, times, columns, _interpolated(run, side), classes)


class PathEnds:
    """Where one side's paths begin: training examples, or what samples start from."""

    def __init__(self, run: Context, side: str, count: int) -> None:
        self._run, self._side, self._seed = run, side, run.seed(side)
        self.source, self.classes = run.starts("train", count).source, None
        if run.classes and side == "backward":
            rows = rows_at(len(run.splits.train), run.config.data.flip, self._seed, 0, count)
            self.classes = run.train_classes()[rows]
        elif run.classes:
            self.classes = np.asarray(self.source.cond(jax.random.key(self._seed), count))

    def __call__(self, start: int, stop: int) -> Ends:
        run, classes = self._run, None if self.classes is None else self.classes[start:stop]
        if self._side == "backward":
            flip = run.config.data.flip
            x = examples_at(run.splits.train, run.units, flip, self._seed, start, stop)
            return run.latents(x), classes
        key = jax.random.key(self._seed)
        return self.source.start(key, np.arange(start, stop), run.shape).x, classes


def _interpolated(run: Context, side: str) -> bool:
    return side == "backward" and run.config.marginals.interpolate


def _needed_steps(run: Context, side: str, steps: tuple[int, ...]) -> tuple[int, ...]:
    return (0, run.config.sampler.steps) if _interpolated(run, side) else steps


def _path_count(run: Context, side: str) -> int:
    counts = run.config.marginals
    epoch = (1 + run.config.data.flip) * len(run.splits.train)
    backward = min(counts.backward_count or epoch, epoch)
    forward = counts.forward_count or backward
    forward = min(forward, len(run.source.train)) if run.source else forward
    return backward if side == "backward" else forward
