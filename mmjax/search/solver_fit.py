"""Fits a solver's times and weights, so that its samples' mean features are the data's.

It minimises |E φ(sample) - E φ(example)|², a maximum mean discrepancy (MMD), by stochastic
Gauss-Newton steps. The Jacobian comes from finite differences on shared noise, so neither the flow
nor the features need a gradient.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PyTree

from mmjax.evaluation.examples import Examples
from mmjax.fields import Batch, Field, Params, Time, bind
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.search import Search
from mmjax.search.solver_family import Changes, SolverFamily
from mmjax.solvers import get_solver
from mmjax.training.batching import DivergenceError, equal_batch_size, finite, map_batches
from mmjax.training.progress import progress_bar

type Residuals = Float[np.ndarray, "samples features"]
type Slopes = Float[np.ndarray, "samples size features"]

_ROUNDS = 8
# A round has count / (this · steps^1.5) samples, so a fit's time hardly depends on the budget.
_COUNT_PER_SAMPLE = 3
_FEWEST_SAMPLES, _MOST_SAMPLES = 8, 128
# Of the mean curvature. It holds back changes that the features hardly see.
_DAMPING = 0.03
_LARGEST_STEP = 1.5
# A fraction of the loss.
_CLEARLY_WORSE = 0.25
# The least weight of a round's own samples in the running estimate of the residual.
_LEAST_WEIGHT = 0.4


class State(NamedTuple):
    """The changes so far, an estimate of E φ(sample) - E φ(example), and the mean of J·Jᵀ."""

    changes: Changes
    residual: Float[np.ndarray, "#features"]
    curvature: Float[np.ndarray, "size size"]

    @classmethod
    def initial(cls, size: int) -> "State":
        return cls(np.zeros(size), np.zeros(1), np.zeros((size, size)))


def fitted_solver(search: Search, budget: float, count: int) -> list[SamplerSpec]:
    """Returns the fitted sampler, whose correctors it adds to `search`, unless it diverges."""
    family = _better_start(search, SolverFamily.within(search.problem, budget))
    wanted = int(count / (_COUNT_PER_SAMPLE * family.steps**1.5))
    samples = np.clip(wanted, _FEWEST_SAMPLES, _MOST_SAMPLES)

    def differences(changes: Changes, sign: int, number: int) -> tuple[Residuals, Slopes]:
        solver = SharedNoiseSolver(family, f"round {number} {sign}", samples // 2)
        moved = [changes, *(changes + sign * np.eye(family.size))]
        first, *others = (search.evaluator.residuals(solver.samples(each)) for each in moved)
        return first, sign * (np.stack(others, axis=1) - first[:, None])

    def next_state(state: State, number: int) -> Params:
        # Half the samples step each way, which cancels the differences' second-order error.
        halves = (differences(state.changes, sign, number) for sign in (1, -1))
        residuals, slopes = map(np.concatenate, zip(*halves, strict=True))
        return gauss_newton_step(state, number, residuals, slopes)._asdict()

    state = State.initial(family.size)
    with progress_bar("fitting the solver", "rounds", _ROUNDS) as bar:
        for number in range(_ROUNDS):
            name = f"solver-{number}.safetensors"
            try:
                state = State(**search.store.params(name, partial(next_state, state, number)))
            except DivergenceError:
                return []
            bar.update()
    spec, correctors = family.sampler(state.changes)
    for name, corrector in correctors.items():
        search.add_corrector(name, corrector)
    return [spec]


def _better_start(search: Search, families: Sequence[SolverFamily]) -> SolverFamily:
    """Returns the first, unless its Gaussian start is clearly worse than the noise itself.

    That start assumes the path x = t·data + (1 - t)·noise with independent ends, which a flow
    that was trained with optimal transport doesn't have.
    """
    problem = search.problem

    def loss(family: SolverFamily) -> float:
        solver = SharedNoiseSolver(family, "start", problem.counts.screening)
        try:
            return search.evaluator.loss(solver.samples(np.zeros(family.size)))
        except DivergenceError:
            return math.inf

    def choose() -> dict[str, int]:
        first, second = map(loss, families)
        return {"index": int(first > second + _CLEARLY_WORSE * abs(second))}

    return families[search.store.record("start", choose)["index"] if len(families) > 1 else 0]


def gauss_newton_step(state: State, number: int, residuals: Residuals, slopes: Slopes) -> State:
    """Takes step `number`, from 0, with each sample's φ - E φ(example) and its derivatives."""
    count, weight = len(residuals), max(1 / (number + 1), _LEAST_WEIGHT)
    # With its own residual, a sample would also be pulled towards the mean, and lose its variety.
    others = (residuals.sum(axis=0) - residuals) / (count - 1)
    others = weight * others + (1 - weight) * state.residual
    gradient, jacobian = np.einsum("npf,nf->p", slopes, others) / count, slopes.mean(axis=0)
    curvature = (number * state.curvature + jacobian @ jacobian.T) / (number + 1)
    damping = _DAMPING * np.diag(curvature).mean() * np.eye(len(curvature))
    step = -np.linalg.lstsq(curvature + damping, gradient)[0] / (1 + number / 2)
    step /= max(1, np.abs(step).max() / _LARGEST_STEP)
    return State(state.changes + step, others.mean(axis=0) + step @ jacobian, curvature)


class SharedNoiseSolver:
    """Draws `count` samples of any sampler of a family, from noise that `purpose` seeds.

    It keeps the first sampler's velocities, so a change at step n costs only the later steps.
    """

    def __init__(self, family: SolverFamily, purpose: str, count: int) -> None:
        problem = family.problem
        start = problem.source.start(problem.key(purpose), np.arange(count), problem.shape)
        self._family, self._noise, self._cond = family, start.x, start.cond
        self._batch_size = equal_batch_size(count, problem.batch_size)
        self._known: list[tuple[Time, Batch, Batch]] = []

    def samples(self, changes: Changes) -> Examples:
        """As `Sampler.run`, but untraced, so that it can tell which calls it has made before."""
        problem, cond = self._family.problem, self._cond
        spec, correctors = self._family.sampler(changes)
        # Each new `Corrector` would be compiled anew, and its field is not.
        fields = {name: corrector.field for name, corrector in correctors.items()}
        sampler = spec.build(problem.flow, problem.shape, problem.source, fields)
        solver, grid = get_solver(sampler.solver), np.asarray(sampler.grid, np.float32)
        x = sampler.correct_at(sampler.noise_scale * self._noise, None, 0, cond)
        state = solver.init(x)
        for n in range(spec.steps):
            x, state = solver.step(self._velocity, jnp.asarray(n), grid, x, state)
        return Examples(finite(np.asarray(sampler.correct_at(x, None, spec.steps, cond))), cond)

    def _velocity(self, t: Time, x: Batch) -> Batch:
        for known_t, known_x, v in self._known:
            if t == known_t and np.array_equal(x, known_x):
                return v
        evaluate = partial(_evaluate, self._family.problem.flow.velocity, jax.device_get(t))
        v = jnp.concatenate(list(map_batches(evaluate, x, self._cond, batch_size=self._batch_size)))
        if len(self._known) < self._family.steps:
            self._known.append((t, x, v))
        return v


@eqx.filter_jit
def _evaluate(velocity: Field, t: Time, x: Batch, cond: PyTree) -> Batch:
    return bind(velocity, cond)(t, x)
