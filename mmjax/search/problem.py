"""What `improve` is given: checked, split, and with a folder in which its work resumes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mmjax.errors import UserError
from mmjax.evaluation.examples import FEWEST, Examples
from mmjax.fields import BatchLike, Field, are_classes
from mmjax.randomness import derive_seed
from mmjax.sampling.cost import flops_per_nfe
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.source import SourceDistribution
from mmjax.solvers.interface import Grid
from mmjax.storage.files import remembered
from mmjax.training.batching import sample_batches

# More samples make every comparison surer, and a flow of fewer FLOPs than this can afford them.
_CHEAP, _MORE_IF_CHEAP = 10**7, 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """Correctors are fitted to `data`, with samples from `fitting`. Trials start from `judging`."""

    velocity: Field
    data: Examples
    validation: Examples
    fitting: SourceDistribution
    judging: SourceDistribution
    count: int
    batch_size: int
    seed: int
    folder: Path = Path()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.x.shape[1:]

    @cached_property
    def flops_per_nfe(self) -> float:
        return flops_per_nfe(self.velocity, self.shape, self.judging.conditions)

    def key(self, purpose: str) -> PRNGKeyArray:
        return jax.random.key(derive_seed(self.seed, purpose))

    def plain(self, solver: str, grid: Grid) -> Sampler:
        return Sampler(self.velocity, self.shape, grid, solver, source=self.judging)

    def samples(self, sampler: Sampler, purpose: str, count: int) -> Examples:
        key = self.key(purpose)
        batches = sample_batches(partial(sampler.draw, key), count, self.batch_size)
        return Examples(np.concatenate(list(batches)), sampler.source.cond(key, count))

    def share(self, divisor: int) -> int:
        """Returns that part of `count`, but no more samples than there are points to start from."""
        more = _MORE_IF_CHEAP if self.flops_per_nfe < _CHEAP else 1
        wanted, starts = max(more * self.count // divisor, 2 * FEWEST), self.judging.points
        return wanted if starts is None else min(wanted, len(starts))

    def remember(self, name: str, compute: Callable[[], Any]) -> Any:
        return remembered(self.folder / f"{name}.json", compute)


def pose(
    velocity: Field,
    data: BatchLike,
    cond: PyTree | None,
    source: BatchLike | None,
    validation: Any,
    count: int,
    batch_size: int,
    seed: int,
) -> Problem:
    """Checks and splits the arguments of `improve`."""
    fitted, held = _split(Examples.checked("data", data, cond), validation, count)
    # All the classes, since a rare one may be missing from the examples that are fitted to.
    fitting = judging = SourceDistribution(None, cond if are_classes(cond) else fitted.cond)
    parts = {"data": fitted, "validation": held}
    if source is not None:
        paired = cond if np.shape(source)[:1] == np.shape(data)[:1] else None
        first, second = Examples.checked("source", source, paired).split(count)
        fitting, judging = (
            SourceDistribution(each.x, fitted.cond if paired is None else each.cond)
            for each in (first, second)
        )
        parts |= {"source": first, "the 15% of source that is held out": second}
    for name, part in parts.items():
        if len(part.x) < FEWEST or part.x.shape[1:] != fitted.x.shape[1:]:
            raise UserError(
                f"improve needs {FEWEST} or more examples of shape {fitted.x.shape[1:]} in {name}, "
                f"but has {part.x.shape}."
            )
    if _layout(held.cond) != _layout(fitted.cond):
        raise UserError("The conditions of validation must have the structure and shapes of cond.")
    return Problem(velocity, fitted, held, fitting, judging, int(count), batch_size, seed)


def _split(data: Examples, validation: Any, count: int) -> tuple[Examples, Examples]:
    """Returns examples to fit to and held-out ones. No example is among both."""
    if validation is None:
        return data.split(count)
    if isinstance(validation, tuple) != (data.cond is not None):
        raise UserError("validation= is a pair (examples, conditions) with cond=, else a batch.")
    given = Examples.checked("validation", *(validation if data.cond is not None else [validation]))
    fitted, given = data.at_most(count), given.at_most(count)
    # `pose` refuses examples of another shape.
    held = given.unseen_in(fitted) if given.x.shape[1:] == fitted.x.shape[1:] else given
    if len(held.x) < max(len(given.x) / 2, min(FEWEST, len(given.x))):
        _log.warning("validation= repeats the data, so part of the data is held out instead.")
        return data.split(count)
    return fitted, held


def _layout(cond: PyTree) -> PyTree:
    return jax.tree.map(lambda rows: str(rows.shape[1:]), cond)
