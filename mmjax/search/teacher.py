"""Examples for a flow whose data is not at hand: its own samples, solved with many steps."""

import logging
import math
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from mmjax.data.splits import VALIDATION_FRACTION
from mmjax.errors import UserError
from mmjax.evaluation.examples import FEWEST, Examples
from mmjax.fields import BatchLike
from mmjax.flows.flow import Flow
from mmjax.randomness import derive_seed
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.fitting import Fitter, stage_inputs
from mmjax.storage.store import locked_stage

# A second-order solver with one evaluation a step, which never evaluates the velocity at t = 1.
_SOLVER = "ab2"
_FEWEST_STEPS, _STEPS_PER_BUDGET = 16, 4

_log = logging.getLogger(__name__)


def teacher_samples(
    flow: Flow,
    shape: tuple[int, ...],
    cond: PyTree | None,
    source: BatchLike | None,
    *,
    budget: float,
    count: int,
    batch_size: int,
    seed: int,
    workdir: str | Path | None,
) -> Examples:
    """Returns `count` samples with conditions from `cond`, or one for each point of `source`."""
    cond = flow.conditions if cond is None else cond
    rows = {len(each) for each in jax.tree.leaves((cond, source)) if np.ndim(each)}
    if len(rows) > 1 or not all(map(np.ndim, jax.tree.leaves(cond))):
        raise UserError("Without data, the arrays of cond= and source= need one number of rows.")
    if source is None and VALIDATION_FRACTION * count < FEWEST:
        least = math.ceil(FEWEST / VALIDATION_FRACTION)
        raise UserError(f"Without data, count must be {least} or more, not {count}.")
    start = SourceDistribution(source, cond)
    steps, pipeline = max(_FEWEST_STEPS, int(_STEPS_PER_BUDGET * budget / flow.nfe)), flow.pipeline
    # A flow-matching pipeline shifts its times to suit the size of its images.
    times = pipeline.grid_from_zero(steps) if pipeline and not pipeline.time_range else steps
    teacher = SamplerSpec.of(_SOLVER, times)
    _log.info("With no data, the target is %d samples of %s.", count, teacher.solver_name)
    inputs = stage_inputs(workdir, "teacher", flow, shape, start) | {"count": count, "seed": seed}
    with locked_stage(workdir, "teacher", inputs) as store:
        no_data = Examples(np.zeros((0, *shape), np.float32))
        fitter = Fitter(
            flow, no_data, start, count, batch_size, derive_seed(seed, "teacher"), store
        )
        return Examples(*fitter.marginals(teacher, [teacher.steps], "forward").at(0, count))
