"""The density of a flow, by the change of variables along its ODE."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from mmjax.errors import UserError, look_up
from mmjax.fields import Batch, BatchLike, Field, Time, as_state, bind
from mmjax.randomness import normal, one_key_each
from mmjax.solvers.integrate import solve, time_grid
from mmjax.solvers.interface import Solver

TRACES = ("exact", "hutchinson")
_ROWS_AT_ONCE = 256


class Likelihood(NamedTuple):
    """Each example's log-density in the flow's own space, and the noise that it comes from."""

    nats: Float[Array, " batch"]
    x0: Batch

    def bits_per_dim(self, bin_width: float = 1.0) -> Float[Array, " batch"]:
        """The code length of a coordinate that was dequantised: 2 / 255 for images in [-1, 1]."""
        return -self.nats / (self.x0[0].size * math.log(2)) - math.log2(bin_width)


def log_likelihood(
    velocity: Field,
    x1: BatchLike,
    *,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str | Solver = "rk4",
    trace: str = "exact",
    probes: int = 1,
    key: PRNGKeyArray | None = None,
    cond: PyTree | None = None,
) -> Likelihood:
    """Returns the density at `x1` of standard normal noise that is pushed through the flow.

    log p(x₁) = log N(x₀) - ∫ div velocity(t, xₜ) dt, along the path from x₀ to x₁.

    Args:
        velocity: The flow, `velocity(t, x)`.
        x1: [batch, *shape], in the space that the velocity works in. It is not encoded.
        steps: The number of uniform steps from t = 0 to t = 1.
        times: Any increasing grid, in place of `steps`.
        solver: A solver, or its name.
        trace: How the divergence is found. "exact" takes a derivative for each dimension.
            "hutchinson" takes one for each of `probes` vectors of random signs, and is unbiased.
        probes: The number of those vectors.
        key: Their source of randomness.
        cond: A batched pytree, which the flow gets as a third argument.

    Returns:
        A named tuple of `nats`, [batch], and `x0`, [batch, *shape]. Its method
        `bits_per_dim(bin_width)` converts the nats, for data that was dequantised.

    Example:
        >>> mmjax.log_likelihood(velocity, data[:5], steps=10).nats.shape
        (5,)
    """
    look_up(dict.fromkeys(TRACES), trace, "trace")
    x1, signs = as_state(x1), None
    if trace == "hutchinson":
        if key is None or probes < 1:
            raise UserError("The Hutchinson trace needs key=, and 1 or more probes.")
        signs = jnp.sign(normal(one_key_each(key, len(x1)), 0, (probes, *x1.shape[1:])))
        signs = signs.swapaxes(0, 1).astype(x1.dtype)
    # The divergence's integral is one more column of the state, so that any solver serves.
    state = jnp.pad(x1.reshape(len(x1), -1), [(0, 0), (0, 1)])
    field = Partial(_with_divergence, bind(velocity, cond), x1.shape, signs)
    state = solve(field, state, time_grid(steps, times)[::-1], solver)
    x0, change = state[:, :-1], state[:, -1]
    return Likelihood(jax.scipy.stats.norm.logpdf(x0).sum(axis=1) + change, x0.reshape(x1.shape))


def _with_divergence(
    velocity: Field,
    shape: tuple[int, ...],
    signs: Float[Array, "probes batch *shape"] | None,
    t: Time,
    state: Float[Array, "batch columns"],
) -> Float[Array, "batch columns"]:
    at_time, x = partial(velocity, t), state[:, :-1].reshape(shape)
    count, size = shape[0], math.prod(shape[1:])
    if _has_custom_vjp(jax.make_jaxpr(at_time)(x).jaxpr):
        # A custom_vjp, such as fused attention, has no forward derivative. The backward one gives
        # the same trace, one direction at a time, since cuDNN's can't be mapped over directions.
        value, pull_back = jax.vjp(at_time, x)
        derivative, together = lambda direction: pull_back(direction.astype(value.dtype))[0], None
    else:
        # On a CPU, a convolution's gradient is many times slower inside a scan than this.
        value, derivative = jax.linearize(at_time, x)
        together = max(1, _ROWS_AT_ONCE // count)

    def along(direction: Batch) -> Float[Array, " batch"]:
        return (direction * derivative(direction)).reshape(count, -1).sum(axis=1)

    def diagonal(index: Array) -> Float[Array, " batch"]:
        axis = jax.nn.one_hot(index, size, dtype=state.dtype).reshape(shape[1:])
        return along(jnp.broadcast_to(axis, shape))

    if signs is None:
        divergence = jax.lax.map(diagonal, jnp.arange(size), batch_size=together).sum(axis=0)
    else:
        divergence = jax.lax.map(along, signs, batch_size=together).mean(axis=0)
    return jnp.column_stack([value.reshape(count, -1), divergence])


def _has_custom_vjp(jaxpr: Jaxpr) -> bool:
    return any(
        equation.primitive.name.startswith("custom_vjp")
        or any(map(_has_custom_vjp, jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
