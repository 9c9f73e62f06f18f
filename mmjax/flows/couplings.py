"""Ways to pair noise with data in a batch.

A coupling returns, for each example, the index of its noise. The data never moves, so anything
that belongs to an example stays with it.

Couplings run on the host while the devices take the previous step. They stay outside the jitted
step because a callback from there can deadlock a CPU with few cores.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from scipy.optimize import linear_sum_assignment

from mmjax.errors import UserError, look_up

Points: TypeAlias = Float[np.ndarray, "batch *shape"]
Partners: TypeAlias = Int[np.ndarray, " batch"]
Coupling: TypeAlias = Callable[..., Partners]

# So many pairs are matched faster than they are priced.
_FEW = 100


def couple(
    rng: np.random.Generator,
    x0: Points,
    x1: Points,
    labels: Shaped[np.ndarray, " batch"] | None = None,
    *,
    coupling: str = "exact",
    **settings: Any,
) -> Points:
    """Returns `x0` in the order that pairs it with `x1`.

    With `labels`, pairs are swapped only within a class. Across classes, each would get the noise
    nearest to it, and sampling, which starts any class from any noise, would go astray.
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
    """OT-CFM: the permutation of least total squared distance."""
    costs = _costs(noise, data)
    return linear_sum_assignment(costs - _prices(costs) if len(costs) > _FEW else costs)[1]


def sinkhorn(
    rng: np.random.Generator,
    noise: Points,
    data: Points,
    epsilon: float = 0.01,
    relative: bool = True,
) -> Partners:
    """OT-CFM: draws each example's partner from the entropic plan.

    `epsilon` is `relative` to the costs' standard deviation, or else a squared distance. A batch on
    which it is too small to converge is matched exactly, which is the plan's limit at zero.
    """
    plan, converged = jax.device_get(_entropic_plan(_costs(noise, data), epsilon, relative))
    if not converged:
        return exact(rng, noise, data)
    # The first of exponential clocks to ring is a draw in proportion to their rates.
    return np.argmax(plan / rng.exponential(size=plan.shape), axis=1)


@partial(jax.jit, static_argnames="relative")
def _entropic_plan(
    costs: Float[Array, "data noise"], epsilon: float, relative: bool
) -> tuple[Float[Array, "data noise"], Bool[Array, ""]]:
    # Imported here because it takes over a second.
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    solution = linear.solve(
        Geometry(costs, epsilon=epsilon, relative_epsilon="std" if relative else None),
        threshold=1e-2,
    )
    return solution.matrix, jnp.asarray(solution.converged)


def _costs(noise: Points, data: Points) -> Float[np.ndarray, "data noise"]:
    # Squared distances, less the terms of a whole row or column, which no plan can change.
    noise, data = (x.reshape(len(x), -1) for x in (noise, data))
    return -2 * (data - data.mean(0)) @ (noise - noise.mean(0)).T


def _prices(costs: Float[np.ndarray, "data noise"]) -> Float[np.ndarray, " noise"]:
    """Returns roughly the dual potential of each column, from a few of Sinkhorn's iterations.

    Taking any prices off changes no matching's rank. These leave most rows a cheapest column of
    their own, and so make the exact search up to nine times shorter.
    """
    epsilon, prices = 0.2 * float(costs.std()) + 1e-30, np.zeros(len(costs))
    with np.errstate(all="ignore"):
        plan = np.exp(np.maximum((costs.min(axis=1, keepdims=True) - costs) / epsilon, -30))
        for _ in range(3):
            columns = np.ones_like(plan[0])
            for _ in range(10):
                rows = 1 / (plan @ columns)
                columns = 1 / (rows @ plan)
            prices += epsilon * np.log(columns)
            # The fourth power is the kernel of a quarter of epsilon. The floor avoids denormals.
            plan = np.square(np.square(rows[:, None] * plan * columns + 1e-7))
            epsilon /= 4
    return np.where(np.isfinite(prices), prices, 0)


COUPLINGS: dict[str, Coupling] = {"independent": independent, "exact": exact, "sinkhorn": sinkhorn}
