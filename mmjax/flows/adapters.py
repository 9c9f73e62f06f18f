"""Models with other conventions, as velocities from noise at t = 0 to data at t = 1."""

from collections.abc import Callable
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PyTree

from mmjax.errors import UserError
from mmjax.fields import NO_CLASS, Batch, Field, Scalar, Time
from mmjax.flows.flow import Flow, as_flow

# From the network's output and its input x = signal·data + noise·ε, to (data, ε).
type Prediction = Callable[[Batch, Batch, Scalar, Scalar], tuple[Batch, Batch]]

PREDICTIONS: dict[str, Prediction] = {
    "epsilon": lambda out, x, signal, noise: ((x - noise * out) / signal, out),
    "sample": lambda out, x, signal, noise: (out, (x - signal * out) / noise),
    "v_prediction": lambda out, x, signal, noise: (
        signal * x - noise * out,
        noise * x + signal * out,
    ),
}

# Data that is worked out from a predicted ε has that prediction's error over t. So timesteps
# before this, where the linear schedule ends, are not used: the cosine one goes on to t = 5e-5.
_EARLIEST_FOR_EPSILON = 0.006
# Even there the error outweighs the data, and an even grid's first step would carry it far. At
# t = 0, where there is no signal to be exact about, the network is asked about this time.
_STAND_IN_FOR_ZERO = 0.05


def reverse_time(velocity: Field) -> Flow:
    """Adapts a model that has its noise at t = 1 and its data at t = 0.

    Args:
        velocity: The model's dx/dt, in its own time.

    Returns:
        The flow -velocity(1 - t, x).

    Example:
        >>> flow = mmjax.reverse_time(lambda t, x: t * x)
        >>> flow(0.25, 2.0)
        -1.5
    """
    if as_flow(velocity).pipeline:
        raise UserError("A pipeline's flow already has its noise at t = 0. Use it as it is.")
    return as_flow(velocity).wrapped(ReversedTime)


class ReversedTime(eqx.Module):
    velocity: Field

    def __call__(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        return -self.velocity(1 - t, x, *cond)


def classifier_free(velocity: Field, scale: ArrayLike, null: PyTree = NO_CLASS) -> Flow:
    """Applies classifier-free guidance: v(null) + scale · (v(cond) - v(null)).

    Args:
        velocity: A conditional flow, `velocity(t, x, cond)`.
        scale: The guidance scale. 1 is no guidance.
        null: What stands for no condition: one example's `cond`, or a number to fill it with.

    Returns:
        The guided flow, whose NFE is twice that of `velocity`.

    Example:
        >>> guided = mmjax.classifier_free(lambda t, x, classes: classes[:, None] - x, 2.0)
        >>> mmjax.sample(guided, x0, steps=4, cond=1).shape
        (64, 2)
    """
    if as_flow(velocity).pipeline:
        raise UserError("Guide a pipeline with from_diffusers(pipe, guidance_scale=...).")
    guided = as_flow(velocity).wrapped(lambda field: _Guided(field, scale, null))
    return replace(guided, nfe=2 * guided.nfe)


class _Guided(eqx.Module):
    velocity: Field
    scale: ArrayLike
    null: PyTree

    def __call__(self, t: Time, x: Batch, cond: PyTree) -> Batch:
        null = jax.tree.map(jnp.full_like, cond, jax.tree.broadcast(self.null, cond))
        free = self.velocity(t, x, null)
        return free + self.scale * (self.velocity(t, x, cond) - free)


class DiffusionFlow(eqx.Module):
    """A variance-preserving diffusion model as the velocity of x = t·data + (1 - t)·ε.

    Timestep k, with its mixture signal·data + noise·ε, lies at t = signal / (signal + noise). The
    two mixtures then differ only in scale, and an Euler step between such times is a DDIM step.
    No timestep reaches t = 1, and few schedules reach t = 0. Beyond them the network is asked about
    a time that it knows, so the velocity is finite and continuous over all of [0, 1].

    Attributes:
        network: `network(timestep, x)`, which is also given timesteps between whole ones.
        times: The t of each timestep, which falls as the timestep rises.
        prediction: What the network predicts: a key of `PREDICTIONS`.
    """

    network: Field
    times: Float[Array, " timesteps"]
    prediction: str = eqx.field(static=True)

    def __init__(
        self, network: Field, alpha_bars: Float[np.ndarray, " timesteps"], prediction: str
    ) -> None:
        signal, noise = np.sqrt(alpha_bars), np.sqrt(1 - alpha_bars)
        self.network, self.prediction = network, prediction
        self.times = jnp.asarray(signal / (signal + noise))

    def __call__(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        known = self._known_time(t)
        timestep = jnp.interp(-known, -self.times, jnp.arange(len(self.times), dtype=float))
        signal, noise = jnp.stack([known, 1 - known]) / jnp.hypot(known, 1 - known)
        mixture = x / jnp.hypot(t, 1 - t)
        out = self.network(timestep, mixture, *cond)
        data, epsilon = PREDICTIONS[self.prediction](out, mixture, signal, noise)
        return data - epsilon

    def _known_time(self, t: Time) -> Time:
        if self.prediction == "epsilon":
            first = jnp.maximum(self.times[-1], _EARLIEST_FOR_EPSILON)
            t = jnp.where(t < first, t + (1 - t / first) * _STAND_IN_FOR_ZERO, t)
        return jnp.clip(t, self.times[-1], self.times[0])


class EDMFlow(eqx.Module):
    """A network with the preconditioning of Karras et al. (2022), as a velocity.

    The noise level sigma lies at t = 1 / (1 + sigma). Beyond the levels that the network knows, it
    is asked about the nearest.

    Attributes:
        network: `network(log(sigma) / 4, x)`, before the scaling of its output.
        time_range: The t of the highest noise level, and of the lowest.
        sigma_data: The data's standard deviation, as the preconditioning assumes it.
        sign: That of the output's weight in the denoised data.
    """

    network: Field
    time_range: tuple[float, float] = eqx.field(static=True)
    sigma_data: float = eqx.field(static=True)
    sign: int = eqx.field(static=True)

    def __call__(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        known = jnp.clip(t, *self.time_range)
        weights = jnp.stack([known * self.sigma_data, 1 - known])
        signal, noise = weights / jnp.hypot(*weights)
        mixture = x / jnp.hypot(t * self.sigma_data, 1 - t)
        out = self.network(jnp.log((1 - known) / known) / 4, mixture, *cond)
        # The preconditioning is a v-prediction of data / sigma_data, up to its sign.
        data, epsilon = PREDICTIONS["v_prediction"](-self.sign * out, mixture, signal, noise)
        return self.sigma_data * data - epsilon


class RectifiedFlow(eqx.Module):
    """A network that predicts noise - data at the timestep (1 - t)·`timesteps`, as a velocity."""

    network: Field
    timesteps: int = eqx.field(static=True)

    def __call__(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        return -self.network((1 - t) * self.timesteps, x, *cond)
