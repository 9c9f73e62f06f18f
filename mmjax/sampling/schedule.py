"""Corrections and their schedules: when to correct samples, and by how much."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mmjax.errors import UserError
from mmjax.fields import Field

type PerTime = Sequence[Float[ArrayLike, ""]] | Float[Array | np.ndarray, " times"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Correction:
    """One correction of the samples: x ← x + alpha · corrector(t, x + beta · ε), ε ~ N(0, I).

    `step` is static. `alpha` and `beta` are traced, so new values never cause recompilation.

    Attributes:
        step: The index of the grid time at which it acts, from 0 to the number of steps.
        corrector: `corrector(t, x)`, which returns a displacement [batch, *shape].
        alpha: The step size.
        beta: The standard deviation of the noise that is added to the corrector's input.

    Example:
        >>> at_the_end = mmjax.Correction(4, corrector, alpha=0.5)
        >>> mmjax.sample(velocity, x0, steps=4, corrections=[at_the_end]).shape
        (64, 2)
    """

    step: int = field(metadata={"static": True})
    corrector: Field
    alpha: Float[ArrayLike, ""]
    beta: Float[ArrayLike, ""] = 0.0


class Schedule(eqx.Module):
    """The corrections of one corrector, as an alpha and a beta for each time of the grid.

    A time whose alpha is zero when the schedule is built is skipped and costs nothing, even after
    the schedule has passed through `jit`.

    Args:
        alpha: [steps + 1], the step size at each time. Parallel sampling takes [steps].
        beta: The noise level at each time, in the same shape. The default is zeros.

    Example:
        >>> schedule = mmjax.Schedule(alpha=[0, 0, 0.5, 0, 1])
        >>> schedule.corrected_steps
        (2, 4)
        >>> mmjax.sample(velocity, x0, steps=4, corrector=corrector, schedule=schedule).shape
        (64, 2)
    """

    alpha: Float[Array, " times"]
    beta: Float[Array, " times"]
    corrected_steps: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, alpha: PerTime, beta: PerTime | None = None) -> None:
        self.alpha = jnp.asarray(alpha, float)
        self.beta = jnp.zeros_like(self.alpha) if beta is None else jnp.asarray(beta, float)
        if self.alpha.ndim != 1 or self.alpha.shape != self.beta.shape:
            raise UserError(
                "alpha and beta must be lists of one length, "
                f"but have shapes {self.alpha.shape} and {self.beta.shape}."
            )
        # Read from the argument: under jit, self.alpha is traced even where it was constant.
        entries = jax.device_get(alpha) if is_known(alpha) else alpha
        self.corrected_steps = tuple(n for n, entry in enumerate(entries) if not is_zero(entry))

    def corrections(self, corrector: Field, steps: int, parallel: bool = False) -> list[Correction]:
        """Returns a `Correction` for each nonzero alpha, on a grid of `steps` steps."""
        if parallel and len(self.alpha) != steps:
            raise UserError(
                f"A parallel schedule has an entry for each step, so it needs {steps} entries, "
                f"not {len(self.alpha)}."
            )
        if not parallel and len(self.alpha) != steps + 1:
            raise UserError(
                f"A grid of {steps} steps has {steps + 1} times, so its schedule needs "
                f"{steps + 1} entries, not {len(self.alpha)}."
            )
        return [Correction(n, corrector, self.alpha[n], self.beta[n]) for n in self.corrected_steps]


def is_known(value: object) -> bool:
    """Whether `value` can be read now, as opposed to being traced."""
    return not isinstance(value, jax.core.Tracer)


def is_zero(value: ArrayLike) -> bool:
    return is_known(value) and not np.asarray(value).any()
