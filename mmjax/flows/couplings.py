"""Ways to pair noise with data in a batch.

A coupling returns, for each example, the index of its noise. The data never moves, so anything
that belongs to an example stays with it.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.optimize import linear_sum_assignment

from mmjax.fields import Batch

Partners: TypeAlias = Int[Array, " batch"]
Coupling: TypeAlias = Callable[[PRNGKeyArray, Batch, Batch], Partners]


def independent(key: PRNGKeyArray, noise: Batch, data: Batch) -> Partners:
    """I-CFM: keeps the pairs as they were drawn."""
    return jnp.arange(len(data))


def exact(key: PRNGKeyArray, noise: Batch, data: Batch) -> Partners:
    """OT-CFM: the permutation of least total squared distance."""
    return jax.pure_callback(
        lambda costs: linear_sum_assignment(np.asarray(costs))[1].astype(np.int32),
        jax.ShapeDtypeStruct((len(data),), jnp.int32),
        _costs(noise, data),
        vmap_method="sequential",
    )


def sinkhorn(key: PRNGKeyArray, noise: Batch, data: Batch, epsilon: float = 0.01) -> Partners:
    """OT-CFM: draws each example's partner from the entropic plan.

    `epsilon` is relative to the costs' standard deviation. A batch on which it is too small to
    converge is matched exactly, which is the plan's limit as epsilon goes to zero.
    """
    # Imported here because it takes over a second.
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    geometry = Geometry(_costs(noise, data), epsilon=epsilon, relative_epsilon="std")
    solution = linear.solve(geometry, threshold=1e-2)
    return jax.lax.cond(
        solution.converged,
        lambda: jax.random.categorical(key, jnp.log(solution.matrix)).astype(jnp.int32),
        lambda: exact(key, noise, data),
    )


def _costs(noise: Batch, data: Batch) -> Float[Array, "data noise"]:
    # Squared distances, less the terms of a whole row or column, which no plan can change.
    noise, data = (x.reshape(len(x), -1) for x in (noise, data))
    return -2 * jnp.matmul(data - data.mean(0), (noise - noise.mean(0)).T, precision="highest")


COUPLINGS: dict[str, Coupling] = {"independent": independent, "exact": exact, "sinkhorn": sinkhorn}
