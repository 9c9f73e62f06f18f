"""The paper's bounds on the W2 distance between forward and backward marginals.

Each takes the distance at `times[0]` and the velocity's Lipschitz constant, and returns the bound
on arrival at each of `times`. A reduction is made by the correction at its time, and so shows in
the entries after it.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mmjax.fields import Batch, Field, Time

PerTime: TypeAlias = Float[np.ndarray, " times"]
PerStep: TypeAlias = Float[ArrayLike, " steps"]


def growth_bound(distance: float, lipschitz: float, times: Float[ArrayLike, " times"]) -> PerTime:
    """Lemma 3.3: with no correction, the distance grows by at most exp(L·Δt)."""
    times = np.asarray(times, float)
    return distance * np.exp(lipschitz * (times - times[0]))


def additive_bound(
    distance: float, lipschitz: float, times: Float[ArrayLike, " times"], reductions: PerStep
) -> PerTime:
    """Theorem 3.4, where the correction before step n takes `reductions[n]` off the distance."""
    growth = growth_bound(1, lipschitz, times)
    return growth * (distance - np.cumsum(np.append(0, np.asarray(reductions) / growth[:-1])))


def multiplicative_bound(
    distance: float, lipschitz: float, times: Float[ArrayLike, " times"], reductions: PerStep
) -> PerTime:
    """Theorem 3.4, where that correction takes the share `reductions[n]` of the distance."""
    kept = np.cumprod(np.append(1, 1 - np.asarray(reductions)))
    return kept * growth_bound(distance, lipschitz, times)


def sampled_lipschitz(velocity: Field, t: Time, x: Batch) -> Float[Array, ""]:
    """The largest norm of the velocity's Jacobian at rows `x`. The true constant may be larger."""
    _, transposed = jax.vjp(lambda x: velocity(t, x), x)
    axes = jnp.broadcast_to(jnp.eye(x.shape[1], dtype=x.dtype)[:, None], (x.shape[1], *x.shape))
    (jacobians,) = jax.vmap(transposed, out_axes=1)(axes)
    return jnp.linalg.norm(jacobians, ord=2, axis=(1, 2)).max()
