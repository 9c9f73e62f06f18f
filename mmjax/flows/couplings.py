"""Couplings: ways to pair noise with data within a batch.

A coupling returns, for each example, the index of its noise. The data keeps its order, so labels
and other conditions stay with their examples.

Couplings run on the host while the devices take the previous step. They stay outside the jitted
step because a callback from there can deadlock a CPU with few cores.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from scipy.optimize import linear_sum_assignment

from mmjax.errors import UserError, look_up

type Points = Float[np.ndarray, "batch *shape"]
type Partners = Int[np.ndarray, " batch"]
type Coupling = Callable[..., Partners]

# Up to this batch size, matching directly is faster than first estimating dual potentials.
_SMALL_BATCH = 100


def couple(
    rng: np.random.Generator,
    x0: Points,
    x1: Points,
    labels: Shaped[np.ndarray, " batch"] | None = None,
    *,
    coupling: str = "exact",
    **settings: Any,
) -> Points:
    """Reorders a batch of noise to pair it with a batch of data. Call it outside jit.

    Args:
        rng: A NumPy generator. Only "sinkhorn" draws from it.
        x0: [batch, *shape], the noise.
        x1: [batch, *shape], the data, which keeps its order.
        labels: [batch], the class of each example. Pairs are then swapped only within a class.
            Otherwise each class would be trained on only the noise nearest to it, although sampling
            starts every class from any noise.
        coupling: "exact" (minibatch optimal transport), "sinkhorn" (entropic optimal transport) or
            "independent".
        **settings: For "sinkhorn": the regularisation `epsilon` (0.01), and whether it is
            `relative` (True) to the standard deviation of the costs.

    Returns:
        [batch, *shape], rows of `x0`. Row i is the partner of `x1[i]`.

    Example:
        >>> noise, examples = np.array([[2.0], [-2.0]]), np.array([[-1.0], [1.0]])
        >>> mmjax.couple(np.random.default_rng(0), noise, examples).tolist()
        [[-2.0], [2.0]]
    """
    pair, x0, x1 = look_up(COUPLINGS, coupling, "coupling"), np.asarray(x0), np.asarray(x1)
    if x0.shape != x1.shape:
        raise UserError(f"x0 and x1 must have one shape, not {x0.shape} and {x1.shape}.")
    if labels is None:
        return x0[pair(rng, x0, x1, **settings)]
    paired, labels = x0.copy(), np.asarray(labels)
    if labels.shape != x1.shape[:1]:
        raise UserError(f"Give one label for each of {len(x1)} pairs, not {labels.shape}.")
    for label in np.unique(labels):
        if len(rows := np.flatnonzero(labels == label)) > 1:
            paired[rows] = x0[rows][pair(rng, x0[rows], x1[rows], **settings)]
    return paired


def independent(rng: np.random.Generator, noise: Points, data: Points) -> Partners:
    """I-CFM: keeps the pairs as they were drawn."""
    return np.arange(len(data))


def exact(rng: np.random.Generator, noise: Points, data: Points) -> Partners:
    """OT-CFM: the permutation with the smallest total squared distance."""
    costs = _costs(noise, data)
    if len(costs) > _SMALL_BATCH:
        costs = costs - _dual_potentials(costs)
    return linear_sum_assignment(costs)[1]


def sinkhorn(
    rng: np.random.Generator,
    noise: Points,
    data: Points,
    epsilon: float = 0.01,
    relative: bool = True,
) -> Partners:
    """OT-CFM: draws each example's partner from the entropic transport plan.

    `epsilon` is `relative` to the costs' standard deviation, or else is a squared distance. If
    Sinkhorn's algorithm doesn't converge on a batch, the batch is matched exactly, which is the
    plan's limit as epsilon → 0.
    """
    plan, converged = jax.device_get(_entropic_plan(_costs(noise, data), epsilon, relative))
    if not converged:
        return exact(rng, noise, data)
    # Sample one column per row with the Gumbel-max trick.
    return np.argmax(plan / rng.exponential(size=plan.shape), axis=1)


@partial(jax.jit, static_argnames="relative")
def _entropic_plan(
    costs: Float[Array, "data noise"], epsilon: float, relative: bool
) -> tuple[Float[Array, "data noise"], Bool[Array, ""]]:
    # Imported here because the import takes over a second.
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    geometry = Geometry(costs, epsilon=epsilon, relative_epsilon="std" if relative else None)
    solution = linear.solve(geometry, threshold=1e-2)
    return solution.matrix, jnp.asarray(solution.converged)


def _costs(noise: Points, data: Points) -> Float[np.ndarray, "data noise"]:
    # Squared distances, without the terms that are constant in a row or a column of the plan.
    noise, data = (x.reshape(len(x), -1) for x in (noise, data))
    return -2 * (data - data.mean(0)) @ (noise - noise.mean(0)).T


def _dual_potentials(costs: Float[np.ndarray, "data noise"]) -> Float[np.ndarray, " noise"]:
    """Estimates the dual potential of each column with a few Sinkhorn iterations.

    Subtracting potentials from the costs doesn't change the optimal matching. It gives most rows a
    cheapest column of their own, which makes the exact solver up to nine times faster.
    """
    epsilon, potentials = 0.2 * float(costs.std()) + 1e-30, np.zeros(len(costs))
    with np.errstate(all="ignore"):
        plan = np.exp(np.maximum((costs.min(axis=1, keepdims=True) - costs) / epsilon, -30))
        for _ in range(3):
            columns = np.ones_like(plan[0])
            for _ in range(10):
                rows = 1 / (plan @ columns)
                columns = 1 / (rows @ plan)
            potentials += epsilon * np.log(columns)
            # The fourth power is the kernel for epsilon / 4. The floor avoids denormal numbers.
            plan = np.square(np.square(rows[:, None] * plan * columns + 1e-7))
            epsilon /= 4
    return np.where(np.isfinite(potentials), potentials, 0)


COUPLINGS: dict[str, Coupling] = {"independent": independent, "exact": exact, "sinkhorn": sinkhorn}
