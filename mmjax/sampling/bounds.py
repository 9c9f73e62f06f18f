"""The paper's bounds on the W2 distance between forward and backward marginals.

Each bound holds on arrival at a time, before any correction at that time. So a correction shows
only in the later entries.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mmjax.fields import Batch, Field, Time

type PerTime = Float[np.ndarray, " times"]
type PerStep = Float[ArrayLike, " steps"]


def growth_bound(distance: float, lipschitz: float, times: Float[ArrayLike, " times"]) -> PerTime:
    """Bounds the W2 distance between forward and backward marginals, with no correction.

    This is the paper's Lemma 3.3: W[n] ≤ W[0] · exp(L · (t[n] - t[0])).

    Args:
        distance: W[0], the distance at `times[0]`.
        lipschitz: L, the velocity's Lipschitz constant in x.
        times: [steps + 1], the increasing times t.

    Returns:
        [steps + 1], the bound at each time.

    Example:
        >>> mmjax.growth_bound(1.0, np.log(4), [0, 0.5, 1]).round(3).tolist()
        [1.0, 2.0, 4.0]
    """
    times = np.asarray(times, float)
    return distance * np.exp(lipschitz * (times - times[0]))


def additive_bound(
    distance: float, lipschitz: float, times: Float[ArrayLike, " times"], reductions: PerStep
) -> PerTime:
    """Bounds the W2 distance when each correction subtracts an amount from the distance.

    This is the paper's Theorem 3.4: W[n + 1] ≤ (W[n] - r[n]) · exp(L · (t[n + 1] - t[n])).

    Args:
        distance: W[0], the distance at `times[0]`.
        lipschitz: L, the velocity's Lipschitz constant in x.
        times: [steps + 1], the increasing times t.
        reductions: [steps], the amount r[n] that the correction before step n subtracts.

    Returns:
        [steps + 1], the bound at each time, before the correction at that time.

    Example:
        >>> mmjax.additive_bound(1.0, np.log(4), [0, 0.5, 1], [0.5, 0.25]).round(3).tolist()
        [1.0, 1.0, 1.5]
    """
    growth = growth_bound(1, lipschitz, times)
    return growth * (distance - np.cumsum(np.append(0, np.asarray(reductions) / growth[:-1])))


def multiplicative_bound(
    distance: float, lipschitz: float, times: Float[ArrayLike, " times"], reductions: PerStep
) -> PerTime:
    """Bounds the W2 distance when each correction removes a fraction of the distance.

    This is the paper's Theorem 3.4: W[n + 1] ≤ (1 - r[n]) · W[n] · exp(L · (t[n + 1] - t[n])).

    Args:
        distance: W[0], the distance at `times[0]`.
        lipschitz: L, the velocity's Lipschitz constant in x.
        times: [steps + 1], the increasing times t.
        reductions: [steps], the fraction r[n] that the correction before step n removes.

    Returns:
        [steps + 1], the bound at each time, before the correction at that time.

    Example:
        >>> mmjax.multiplicative_bound(1.0, np.log(4), [0, 0.5, 1], [0.5, 0.75]).round(3).tolist()
        [1.0, 1.0, 0.5]
    """
    kept = np.cumprod(np.append(1, 1 - np.asarray(reductions)))
    return kept * growth_bound(distance, lipschitz, times)


def sampled_lipschitz(velocity: Field, t: Time, x: Batch) -> Float[Array, ""]:
    """The largest norm of the velocity's Jacobian at rows `x`. The true constant may be larger."""
    _, transposed = jax.vjp(lambda x: velocity(t, x), x)
    axes = jnp.broadcast_to(jnp.eye(x.shape[1], dtype=x.dtype)[:, None], (x.shape[1], *x.shape))
    (jacobians,) = jax.vmap(transposed, out_axes=1)(axes)
    return jnp.linalg.norm(jacobians, ord=2, axis=(1, 2)).max()
