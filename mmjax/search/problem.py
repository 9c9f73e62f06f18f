"""What a search is given: a flow, real examples, and the noise that its samples start from."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mmjax.errors import UserError
from mmjax.evaluation.examples import FEWEST, Examples
from mmjax.fields import BatchLike, are_classes
from mmjax.flows.fingerprint import fingerprint
from mmjax.flows.flow import Flow
from mmjax.randomness import derive_seed
from mmjax.sampling.cost import flops_per_nfe
from mmjax.sampling.source import SourceDistribution
from mmjax.training.batching import apply_in_batches

# More samples make every comparison more certain, and a flow of fewer FLOPs can afford them.
_CHEAP_FLOPS, _MORE_IF_CHEAP = 10**7, 5
_COSTLY_FLOPS = 10**9
_NEARLY_BLACK = 0.1

_log = logging.getLogger(__name__)


class Counts(NamedTuple):
    """The samples that rank a plain sampler, that score a trial, and that the check draws."""

    screening: int
    trial: int
    check: int


@dataclass(frozen=True)
class Problem:
    """All arrays are in the space that the velocity works in.

    Attributes:
        data: The examples that correctors are fitted to, and that trials are scored against.
        validation: Held-out examples, for the check alone.
        source: What the samples that are scored start from.
        as_delivered: Turns samples into what users get, such as rounded pixels, before scoring.
    """

    flow: Flow
    data: Examples
    validation: Examples
    source: SourceDistribution
    counts: Counts
    batch_size: int
    seed: int
    as_delivered: Callable[[np.ndarray], np.ndarray] = lambda x: x

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.x.shape[1:]

    @property
    def is_costly(self) -> bool:
        """Whether the flow is so large that a search must save its evaluations."""
        return flops_per_nfe(self.flow, self.shape, self.source.conditions) >= _COSTLY_FLOPS

    def key(self, purpose: str) -> PRNGKeyArray:
        return jax.random.key(derive_seed(self.seed, purpose))


def make_problem(
    flow: Flow,
    data: Examples,
    source_cond: PyTree | None,
    source: BatchLike | None,
    validation: Any,
    count: int,
    batch_size: int,
    seed: int,
) -> tuple[Problem, SourceDistribution]:
    """Splits the arguments of `improve`. Also returns the source that correctors are fitted on.

    `source_cond` stays paired with `source`, if that has a point for each of its rows.
    """
    if validation is not None:
        is_pair = isinstance(validation, tuple)
        if is_pair != (data.cond is not None) and flow.conditions is None:
            raise UserError(
                "validation= is a pair (examples, conditions) with cond=, else a batch."
            )
        held_x, held_cond = validation if is_pair else (validation, None)
        validation = examples_of(flow, "validation", held_x, held_cond, batch_size)
    training, held = _split(data, validation, count)
    # All the classes, since a rare one may be missing from the training examples.
    fitting = scoring = SourceDistribution(
        None, data.cond if are_classes(data.cond) else training.cond
    )
    parts = {"data": training, "validation": held}
    if source is not None:
        paired = paired_with(source, source_cond)
        first, second = Examples.checked("source", source, paired).split(count)
        fitting, scoring = (
            SourceDistribution(each.x, training.cond if paired is None else each.cond)
            for each in (first, second)
        )
        parts |= {"source": first, "the 15% of source that is held out": second}
    shape = training.x.shape[1:]
    for name, part in parts.items():
        if len(part.x) < FEWEST or part.x.shape[1:] != shape:
            raise UserError(
                f"improve needs {FEWEST} or more examples of shape {shape} in {name}, "
                f"but has {part.x.shape}."
            )
    if _layout(held.cond) != _layout(training.cond):
        raise UserError("The conditions of validation must have the structure and shapes of cond.")
    # This names a velocity that can't be traced, before anything else traces it.
    fingerprint(flow.velocity, shape, scoring.conditions)
    counts = _counts(count, flow, shape, scoring)
    return Problem(flow, training, held, scoring, counts, batch_size, seed), fitting


def check_counts(count: int, batch_size: int) -> None:
    for name, value, lowest in [("count", count, 2 * FEWEST), ("batch_size", batch_size, 1)]:
        if not isinstance(value, int | np.integer) or value < lowest:
            raise UserError(f"{name} must be a whole number from {lowest} up, not {value!r}.")


def examples_of(flow: Flow, name: str, x: BatchLike, cond: PyTree, batch_size: int) -> Examples:
    """Returns a user's examples, checked, in the space that the velocity works in."""
    if cond is None and flow.conditions is not None:
        if flow.has_several_conditions:
            raise UserError(
                f"This flow has several prompts or classes, so each example of {name} needs the "
                "index of its own, as cond=."
            )
        cond = flow.default_cond(np.arange(np.shape(x)[0]))
    # Such as ToTensor's images, which a corrector would teach the pipeline to wash out.
    if flow.pipeline and 0 <= np.min(np.asarray(x), initial=1) < _NEARLY_BLACK:
        raise UserError(f"A pipeline's images are from -1 to 1, but black is 0 in {name}.")
    x = apply_in_batches(flow.encode, x, batch_size) if flow.has_latents else x
    examples = Examples.checked(name, x, cond)
    if flow.shape not in (None, shape := examples.x.shape[1:]):
        raise UserError(f"The flow takes examples of shape {flow.shape}, but {name} has {shape}.")
    return examples


def paired_with(source: BatchLike, cond: PyTree) -> PyTree | None:
    """Returns `cond` if it has a row for each point of `source`."""
    same = all(np.shape(rows)[:1] == np.shape(source)[:1] for rows in jax.tree.leaves(cond))
    return cond if same else None


def _counts(count: int, flow: Flow, shape: tuple[int, ...], source: SourceDistribution) -> Counts:
    cheap = flops_per_nfe(flow, shape, source.conditions) < _CHEAP_FLOPS
    total = count * (_MORE_IF_CHEAP if cheap else 1)
    most = total if source.points is None else len(source.points)
    return Counts(*(min(max(total // part, 2 * FEWEST), most) for part in (20, 10, 5)))


def _split(data: Examples, validation: Examples | None, count: int) -> tuple[Examples, Examples]:
    """Returns training examples and held-out ones. No example is among both."""
    if validation is None:
        return data.split(count)
    training, given = data.at_most(count), validation.at_most(count)
    # `make_problem` refuses examples of another shape.
    held = given.unseen_in(training) if given.x.shape[1:] == training.x.shape[1:] else given
    if len(held.x) < max(len(given.x) / 2, min(FEWEST, len(given.x))):
        _log.warning("validation= repeats the data, so part of the data is held out instead.")
        return data.split(count)
    return training, held


def _layout(cond: PyTree) -> PyTree:
    return jax.tree.map(lambda rows: str(rows.shape[1:]), cond)
