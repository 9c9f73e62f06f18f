"""A velocity together with what can't be read from it: its cost, and the space that it works in."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float, Int, PyTree

from mmjax.errors import UserError
from mmjax.fields import Batch, Field, Time, hashable

# Part of the key of every jit cache.
_TRACING_FOR = jax.make_user_context()


def _identity(x: Any) -> Any:
    return x


_UNCHANGED = jax.tree_util.Partial(_identity)


@dataclass(frozen=True, eq=False)
class Pipeline:
    """How a diffusers pipeline calls its network, which an exported scheduler must follow.

    Attributes:
        scheduler: The class name of the pipeline's own scheduler.
        scheduler_config: That scheduler's settings.
        adapt: Makes a velocity of `network(timestep, x)`. It is linear in x and in the output.
        grid: Returns the times at which that scheduler takes a number of steps, and then 1.
        time_range: The least and greatest t that a diffusion model knows. None for flow matching.
        patch: The side of the squares of the state that the pipeline packs into tokens, or 0.
        prompts: Those that a sample's `cond` is an index of.
    """

    scheduler: str
    scheduler_config: dict[str, Any]
    adapt: Callable[[Field], Field]
    grid: Callable[[int], Float[np.ndarray, " times"]]
    time_range: tuple[float, float] | None = None
    patch: int = 0
    prompts: tuple[str, ...] = ()

    def grid_from_zero(self, steps: int) -> list[float]:
        """Returns `grid(steps)` with its first time moved to t = 0, where a search's noise is."""
        return [0, *self.grid(steps)[1:]]

    def noise_scale(self, t: Time | float) -> Time | float:
        """The scale of the noise with which the pipeline would start at time t. It is 1 at 0."""
        return 1.0 if self.time_range is None else (t**2 + (1 - t) ** 2) ** 0.5


class Flow(eqx.Module):
    """A velocity that declares its cost, or that works on latents. It serves as any velocity does.

    Attributes:
        velocity: `velocity(t, x)` or `velocity(t, x, cond)`, from noise at t = 0 to data at t = 1.
        nfe: The network evaluations in one call of the velocity.
        flops: The FLOPs of one network evaluation for one sample. By default they are counted in
            the traced program, which can't see inside a callback.
        encode: Maps a batch of examples to the states `x` that the velocity takes.
        decode: Maps a batch of states to examples. Samplers return decoded samples.
        shape: The shape of one state, where it is known.
        conditions: A batched pytree. Samples that are given no conditions take its rows in turn.
        pipeline: The conventions of the diffusers pipeline that the flow comes from, if any.

    Example:
        >>> flow = mmjax.Flow(velocity, flops=1e9, encode=jnp.log, decode=jnp.exp)
        >>> bool((mmjax.sample(flow, x0, steps=4) > 0).all())
        True
    """

    velocity: Field
    _: KW_ONLY
    nfe: int = eqx.field(default=1, static=True)
    flops: float | None = eqx.field(default=None, static=True)
    encode: Callable[[Any], Any] = _UNCHANGED
    decode: Callable[[Any], Any] = _UNCHANGED
    shape: tuple[int, ...] | None = eqx.field(default=None, static=True)
    conditions: PyTree | None = None
    pipeline: Pipeline | None = eqx.field(default=None, static=True)

    def __check_init__(self) -> None:
        if not callable(self.velocity):
            raise UserError(f"A flow is a function velocity(t, x), not {self.velocity!r:.80}.")
        if not (isinstance(self.nfe, int) and self.nfe >= 1):
            raise UserError(f"A flow's nfe must be a whole number from 1 up, not {self.nfe!r}.")
        if self.flops is not None and not 0 < self.flops < math.inf:
            raise UserError(f"A flow's flops must be above 0, not {self.flops!r}.")
        if _changes(self.encode) != _changes(self.decode):
            raise UserError("Give a flow both encode= and decode=, or neither.")

    def __call__(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        if not cond and self.conditions is not None:
            cond = (self.default_cond(np.arange(len(x))),)
        return self.velocity(t, x, *cond)

    def default_cond(self, indices: Int[ArrayLike, " batch"]) -> PyTree | None:
        """Returns the rows of `conditions` for the samples with these numbers."""
        return jax.tree.map(
            lambda rows: jnp.asarray(rows)[jnp.mod(indices, len(rows))], self.conditions
        )

    @property
    def has_several_conditions(self) -> bool:
        return self.conditions is not None and len(jax.tree.leaves(self.conditions)[0]) > 1

    @property
    def has_latents(self) -> bool:
        return _changes(self.decode)

    def wrapped(self, wrap: Callable[[Field], Field]) -> "Flow":
        """Returns the flow whose velocity is `wrap(velocity)`, with all that this one declares."""
        return replace(self, velocity=wrap(hashable(self.velocity)))


def _changes(function: Callable[[Any], Any]) -> bool:
    return getattr(function, "func", None) is not _identity


def as_flow(velocity: Field) -> Flow:
    return velocity if isinstance(velocity, Flow) else Flow(velocity)


def retraced(velocity: Field) -> Flow:
    """Returns the flow with the values that it closes over now, where jit would keep the first."""
    return as_flow(velocity).wrapped(
        lambda field: _Retraced(field.field if isinstance(field, _Retraced) else field, object())
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Retraced:
    """A field that shares no compiled program with its earlier uses, nor does any jit inside it."""

    field: Field
    token: object = eqx.field(static=True)

    def __call__(self, t: Time, x: Batch, *cond: PyTree) -> Batch:
        # Outside jit the field is called as the user would call it, with nothing to compile anew.
        if not isinstance(x, jax.core.Tracer):
            return self.field(t, x, *cond)
        with _TRACING_FOR(self.token):
            return self.field(t, x, *cond)
