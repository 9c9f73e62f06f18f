"""Ways to pair noise with data in a batch.

A coupling returns, for each example, the index of its noise. The data never moves, so anything
that belongs to an example stays with it.

Couplings run on the host while the devices take the previous step. They stay outside the jitted
step because a callback from there can deadlock a CPU with few cores.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.optimize import linear_sum_assignment

Points: TypeAlias = Float[np.ndarray, "batch *shape"]
Partners: TypeAlias = Int[np.ndarray, " batch"]
Coupling: TypeAlias = Callable[[np.random.Generator, Points, Points], Partners]


def coupled_noise(rng: np.random.Generator, data: Points, coupling: Coupling) -> Points:
    """Draws standard normal noise, in the order that pairs it with `data`."""
    noise = rng.standard_normal(data.shape, np.float32)
    return noise[coupling(rng, noise, data)]


def independent(rng: np.random.Generator, noise: Points, data: Points) -> Partners:
    """I-CFM: keeps the pairs as they were drawn."""
    return np.arange(len(data))


def exact(rng: np.random.Generator, noise: Points, data: Points) -> Partners:
    """OT-CFM: the permutation of least total squared distance."""
    return linear_sum_assignment(_costs(noise, data))[1]


def sinkhorn(
    rng: np.random.Generator, noise: Points, data: Points, epsilon: float = 0.01
) -> Partners:
    """OT-CFM: draws each example's partner from the entropic plan.

    `epsilon` is relative to the costs' standard deviation. A batch on which it is too small to
    converge is matched exactly, which is the plan's limit as epsilon goes to zero.
    """
    plan, converged = jax.device_get(_entropic_plan(_costs(noise, data), epsilon))
    if not converged:
        return exact(rng, noise, data)
    # The first of exponential clocks to ring is a draw in proportion to their rates.
    return np.argmax(plan / rng.exponential(size=plan.shape), axis=1)


@jax.jit
def _entropic_plan(
    costs: Float[Array, "data noise"], epsilon: float
) -> tuple[Float[Array, "data noise"], Bool[Array, ""]]:
    # Imported here because it takes over a second.
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    solution = linear.solve(
        Geometry(costs, epsilon=epsilon, relative_epsilon="std"), threshold=1e-2
    )
    return solution.matrix, jnp.asarray(solution.converged)


def _costs(noise: Points, data: Points) -> Float[np.ndarray, "data noise"]:
    # Squared distances, less the terms of a whole row or column, which no plan can change.
    noise, data = (x.reshape(len(x), -1) for x in (noise, data))
    return -2 * (data - data.mean(0)) @ (noise - noise.mean(0)).T


COUPLINGS: dict[str, Coupling] = {"independent": independent, "exact": exact, "sinkhorn": sinkhorn}
