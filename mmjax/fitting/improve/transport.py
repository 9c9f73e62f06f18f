"""The transport to the data: a sliced flow of as many directions as a cost allows, then an affine
map that puts right the leading moments, which the sliced flow's last steps leave noisy."""

import math
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Int, PyTree

from mmjax.correctors.affine import Affine, fit_affine
from mmjax.correctors.sliced import fit_transport, replay
from mmjax.fields import Batch, Field, Time, per_example
from mmjax.fitting.improve.problem import Examples, Problem
from mmjax.fitting.marginals import Ends, fill_store
from mmjax.fitting.progress import progress_bar
from mmjax.metrics.components import leading_axes
from mmjax.randomness import derive_seed
from mmjax.sampling.cost import operations
from mmjax.sampling.origin import are_classes
from mmjax.sampling.sampler import Sampler
from mmjax.sliced.leg import Leg, Points, blank_leg
from mmjax.sliced.pyramid import Stage, as_grid, plan
from mmjax.storage.legs import read_legs, write_legs
from mmjax.storage.marginal_store import MarginalStore
from mmjax.storage.tensors import Tensors

_KNOTS = 16
# A direction for each dimension and this many examples, within limits.
_EXAMPLES_A_SWEEP = 50
_DIRECTIONS = 2_000, 10**6
# With more, a class has too few examples and knots to be moved apart from the others.
_MOST_CLASSES = 32
# Matching more axes than this made images worse.
_MOST_AXES = 64
_EXAMPLES_AN_AXIS = 16


class Transport(NamedTuple):
    """Its `labels` are the classes that it tells apart. It ignores any other conditions."""

    legs: list[Leg]
    affine: Affine
    labels: Int[np.ndarray, " classes"]

    @property
    def field(self) -> Field:
        return Partial(_displacement, jax.device_put(self))

    @property
    def arrays(self) -> Tensors:
        return {"affine": self.affine._asdict(), "labels": self.labels}

    @classmethod
    def stored(cls, legs: list[Leg], arrays: Tensors) -> "Transport":
        return cls(legs, Affine(**arrays["affine"]), arrays["labels"])


def _displacement(transport: Transport, t: Time, x: Batch, cond: PyTree | None = None) -> Batch:
    legs, affine, labels = transport
    moves = affine(replay(legs, _points(labels, x, cond))) - x
    if not len(labels):
        return moves
    # A class that it was not fitted to is left alone.
    return jnp.where(per_example(jnp.isin(jnp.asarray(cond), labels), x), moves, 0)


def _points(labels: Int[Array | np.ndarray, " classes"], x: Batch, cond: PyTree) -> Points:
    return Points(x, jnp.searchsorted(labels, cond, method="compare_all") if len(labels) else None)


def affordable_stages(problem: Problem, cost: float) -> tuple[list[Stage] | None, float]:
    """Returns the stages that the data can support, thinned to that `cost`, and what they cost.

    With none, the transport is its affine map alone. None means that even this costs too much.
    """
    grid, labels, particles = as_grid(problem.shape), _labels(problem.data), _particles(problem)
    size, axes = math.prod(grid), _axes(problem)

    def cost_of(stages: list[Stage]) -> float:
        still = Affine(*(jnp.zeros(shape) for shape in [size, (size, axes), (axes, size)]))
        blank = Transport(
            [blank_leg(stage, len(labels), _KNOTS) for stage in stages], still, labels
        )
        work = operations(blank.field, problem.shape, problem.fitting.conditions)
        return work / problem.operations_a_call

    if (least := cost_of([])) >= cost:
        return None, 0.0
    examples = min(particles, 2 * len(problem.data.x))
    if examples < size:
        # A sliced flow would learn their accidents, which new samples get as grain.
        return [], least
    directions = np.clip(size * examples / _EXAMPLES_A_SWEEP, *_DIRECTIONS)
    while (needed := cost_of(stages := plan(grid, math.ceil(directions), particles))) > cost:
        if all(stage.steps == 1 for stage in stages):
            return [], least
        directions *= 0.97 * (cost - least) / (needed - least)
    return stages, needed


def fitted_transport(problem: Problem, base: Sampler, stages: list[Stage]) -> Transport:
    """Fits the transport from the samples of `base` to the data."""
    path, labels = problem.folder / "transport.safetensors", _labels(problem.data)
    if not path.exists():
        sides = _forward(problem, base), problem.data
        forward, backward = (_points(labels, jnp.asarray(x), cond) for x, cond in sides)
        seed = [derive_seed(problem.seed, "transport")]
        with progress_bar("transport", "directions", sum(s.directions for s in stages)) as bar:
            legs, moved = fit_transport(
                forward, backward, stages, seed, knots=_KNOTS, on_step=bar.update
            )
        x, y = (np.reshape(each, (len(each), -1)) for each in (np.asarray(moved.x), problem.data.x))
        affine = fit_affine(x, y, leading_axes(y, _axes(problem)))
        write_legs(path, legs, problem.shape, Transport(legs, affine, labels).arrays)
    return Transport.stored(*read_legs(path)[:2])


def _axes(problem: Problem) -> int:
    examples = min(_particles(problem), len(problem.data.x))
    return min(_MOST_AXES, math.prod(problem.shape), examples // _EXAMPLES_AN_AXIS)


def _forward(problem: Problem, base: Sampler) -> Examples:
    key, count, origin = problem.key("forward"), _particles(problem), problem.fitting
    store = MarginalStore(problem.folder / "forward", (1, count, *problem.shape))

    def ends(start: int, stop: int) -> Ends:
        x, _, cond = origin.start(key, np.arange(start, stop), problem.shape)
        return x, cond

    sampler, size = replace(base, origin=origin), problem.batch_size
    fill_store(store, sampler, ends, [base.steps], backwards=False, batch_size=size)
    return Examples(store.read(np.zeros(count, int), np.arange(count)), origin.cond(key, count))


def _particles(problem: Problem) -> int:
    return problem.count if problem.fitting.points is None else len(problem.fitting.points)


def _labels(data: Examples) -> Int[np.ndarray, " classes"]:
    labels = np.unique(np.asarray(data.cond)) if are_classes(data.cond) else np.zeros(0, int)
    return labels if len(labels) <= _MOST_CLASSES else labels[:0]
