"""The marginals stage."""

from functools import partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from mmjax.data.batches import examples_at
from mmjax.experiment.candidates import base_candidate
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.workdir import stage
from mmjax.fitting.marginals import fill_store
from mmjax.randomness import sample_keys, source_noise
from mmjax.storage.marginal_store import MarginalStore


def corrected_steps(config: ConfigDict, name: str) -> tuple[int, ...]:
    """Returns the numbers of the grid times that a corrector is fitted for. -1 is the last."""
    last = config.sampler.steps
    return tuple(sorted({last if n == -1 else n for n in config[name].at_steps or range(last + 1)}))


def marginal_inputs(
    run: Context, flow: Trained, side: str, steps: tuple[int, ...]
) -> dict[str, Any]:
    """Returns what the "backward" or "forward" marginals at the grid's `steps` depend on."""
    return {
        "flow": flow.folder.name,
        "solver": run.config.sampler.solver,
        "steps": run.config.sampler.steps,
        "at_steps": steps,
        "count": _path_count(run, side),
    }


def marginals(run: Context, flow: Trained, side: str, steps: tuple[int, ...]) -> MarginalStore:
    """Returns those marginals, solving whatever is not yet stored."""
    config, shape, seed = run.config, run.units.shape, run.seed(side)
    inputs = marginal_inputs(run, flow, side, steps)
    store = MarginalStore(stage(run.workdir, side, inputs), (len(steps), inputs["count"], *shape))

    def noise(start: int, stop: int) -> np.ndarray:
        keys = sample_keys(jax.random.key(seed), np.arange(start, stop))
        return np.asarray(source_noise(keys, shape))

    data = partial(examples_at, run.splits.train, run.units, config.data.flip, seed)
    fill_store(
        store,
        base_candidate(config).sampler(flow.field, shape),
        data if side == "backward" else noise,
        steps,
        backwards=side == "backward",
        batch_size=config.batch_size,
    )
    return store


def _path_count(run: Context, side: str) -> int:
    counts = run.config.marginals
    epoch = (1 + run.config.data.flip) * len(run.splits.train)
    backward = min(counts.backward_count or epoch, epoch)
    return backward if side == "backward" else counts.forward_count or backward
