"""Awkward but ordinary problems for `improve`: Gaussian mixtures, whose velocity has a closed form.

The data comes from one mixture and the flow makes another, so the flow's error is known.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from sklearn.ensemble import HistGradientBoostingClassifier

import mmjax

ERRORS = ("weights", "widths", "means", "none")
TRAITS = ("scales", "tails", "outliers", "rare mode", "repeats", "classes", "condition")
SHAPES = ((2,), (6,), (12,), (24,), (8, 1), (3, 4), (2, 2, 3), (2, 1, 2, 2), (8, 8))
# A layer of this width gives each call of the flow the FLOPs of a small network.
WIDTH = 512


class Mixture(NamedTuple):
    """x ~ Σ weights[k] · N(means[k] + shifts[class] + value · slopes, widths[k]²)."""

    weights: np.ndarray
    means: np.ndarray
    widths: np.ndarray
    shifts: np.ndarray
    slopes: np.ndarray

    def offsets(self, cond: np.ndarray | None) -> np.ndarray | float:
        if cond is None:
            return 0.0
        return cond @ self.slopes if cond.ndim == 2 else jnp.asarray(self.shifts)[cond]


def mixture_velocity(
    mixture: Mixture, layer: jax.Array, t: jax.Array, x: jax.Array, cond: jax.Array | None = None
) -> jax.Array:
    """The exact I-CFM velocity from N(0, I) to the mixture. `layer` is zero: it only costs."""
    rows = x.reshape(len(x), -1)
    means = mixture.means[:, None] + mixture.offsets(cond)
    squares, gaps = mixture.widths[:, None] ** 2, rows - t * means
    variances = (1 - t) ** 2 + t**2 * squares
    energies = jnp.sum(gaps**2 / variances + jnp.log(variances), -1, keepdims=True) / 2
    posterior = jax.nn.softmax(jnp.log(mixture.weights)[:, None, None] - energies, axis=0)
    velocity = jnp.sum(posterior * (means + (t * squares - (1 - t)) / variances * gaps), axis=0)
    # Counted in the cost and never run, so that the problems are quick.
    padding = jax.lax.cond(
        t < 0,
        lambda: (jnp.broadcast_to(rows[:, :1], (len(x), len(layer))) @ layer)[:, :1],
        lambda: jnp.zeros_like(rows[:, :1]),
    )
    return (velocity + padding).reshape(x.shape)


@dataclass(frozen=True)
class Problem:
    truth: Mixture
    model: Mixture
    shape: tuple[int, ...]
    traits: tuple[str, ...] = ()

    @property
    def velocity(self) -> Partial:
        model = Mixture(*(jnp.asarray(part, jnp.float32) for part in self.model))
        return Partial(mixture_velocity, model, jnp.zeros((WIDTH, WIDTH), jnp.float32))

    def draw(self, seed: int, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns independent examples of the true distribution, and their conditions."""
        random, truth, cond = np.random.default_rng(seed), self.truth, None
        if "classes" in self.traits:
            cond = random.integers(len(truth.shifts), size=count).astype(np.int32)
        elif "condition" in self.traits:
            cond = random.standard_normal((count, len(truth.slopes)), np.float32)
        modes = random.choice(len(truth.weights), count, p=truth.weights)
        size = truth.means[modes].shape
        noise = random.standard_t(4, size) if "tails" in self.traits else random.normal(size=size)
        x = truth.means[modes] + np.asarray(truth.offsets(cond)) + truth.widths[modes] * noise
        if "outliers" in self.traits:
            x[random.random(count) < 0.001, 0] = 999 * truth.widths[0, 0] / 0.3
        return x.astype(np.float32).reshape(count, *self.shape), cond

    def training_set(self, count: int) -> tuple[np.ndarray, np.ndarray | None]:
        if "repeats" not in self.traits:
            return self.draw(0, count)
        return jax.tree.map(lambda rows: np.repeat(rows, 4, axis=0), self.draw(0, count // 4))

    def c2st(self, sampler: mmjax.Sampler, count: int) -> float:
        """Of new samples against new examples, each with its conditions."""
        real, (_, cond) = self.draw(1, count), self.draw(2, count)
        return c2st(real, (np.asarray(sampler(jax.random.key(2), count, cond=cond)), cond))


def make_problem(
    seed: int, error: str, traits: tuple[str, ...], shape: tuple[int, ...], classes: int = 120
) -> Problem:
    """Four modes of width 0.3, with means from N(0, 1.5²), and a flow with that kind of `error`."""
    random, size = np.random.default_rng(seed), math.prod(shape)
    weights, means = random.dirichlet(np.full(4, 8.0)), random.normal(0, 1.5, (4, size))
    widths, slopes = np.full((4, size), 0.3), np.zeros((2, size))
    wrong = random.permutation([0.4, 0.7, 1.4, 2.2]) * weights if error == "weights" else weights
    wrong = wrong / wrong.sum()
    if "rare mode" in traits:
        weights, wrong = (np.append(0.995 * each, 0.005) for each in (weights, wrong))
        means, widths = np.vstack([means, np.full(size, 8.0)]), np.vstack([widths, widths[:1]])
    if "condition" in traits:
        tied = min(2, size - 1)
        means[:, -tied:], widths[:, -tied:], slopes[:tied, -tied:] = 0, 0.05, np.eye(tied)
    truth = Mixture(weights, means, widths, random.normal(0, 1.5, (classes, size)), slopes)
    model = truth._replace(weights=wrong)
    if error == "widths":
        model = model._replace(widths=widths * random.choice([0.6, 1.6]))
    if error == "means" and "classes" in traits:
        misplaced = np.arange(classes)[:, None] % 10 == 0
        model = model._replace(shifts=truth.shifts + misplaced * random.normal(size=size))
    elif error == "means":
        model = model._replace(means=means + widths * random.normal(size=means.shape))
    problem = Problem(truth, model, shape, traits)
    if "scales" not in traits:
        return problem
    scales = np.ones(size)
    scales[random.permutation(size)[:2]] = 30, random.choice([30, 0.1])
    truth, model = (Mixture(m.weights, *(scales * a for a in m[1:])) for m in (truth, model))
    return replace(problem, truth=truth, model=model)


def c2st(*sides: tuple[np.ndarray, np.ndarray | None]) -> float:
    """The held-out accuracy of boosted trees at telling two equally large sets apart."""
    first, second = (
        np.hstack([part.reshape(len(part), -1) for part in side if part is not None])
        for side in sides
    )
    rows, labels = np.vstack([first, second]), np.repeat([0, 1], len(first))
    trees = HistGradientBoostingClassifier(random_state=0).fit(rows[::2], labels[::2])
    return trees.score(rows[1::2], labels[1::2])
