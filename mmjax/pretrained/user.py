"""A flow that a function of the user's returns, named as `module:function`."""

import math
import pkgutil
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from mmjax.errors import UserError, explaining
from mmjax.fields import Batch, Field, Time, bind
from mmjax.flows.flow import retraced

FUNCTION_NAME = re.compile(r"(\w+\.)*\w+:\w+")
# Dense at the ends, where users clamp and edit their velocities.
_PROBED_TIMES = (0, 0.001, 0.01, 0.1, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9, 0.97, 0.99, 0.999, 1)


@dataclass(frozen=True)
class UserFlow:
    """Its weights can't be seen or stored, so it is known by its name and by what it outputs."""

    kind: str
    field: Field

    @classmethod
    def given(cls, flow: Field | str) -> "UserFlow":
        """Takes what a user passed: a velocity, or the `module:function` that returns one."""
        if callable(flow):
            return cls("the caller", retraced(flow))
        if not (isinstance(flow, str) and FUNCTION_NAME.fullmatch(flow)):
            raise UserError(f"The flow must be a velocity or module:function, not {flow!r:.80}.")
        with explaining(f"Cannot load the flow {flow}"):
            return cls.load(flow)

    @classmethod
    def load(cls, name: str) -> "UserFlow":
        """Imports and calls `name`, which must come from the user and never from a file."""
        # `python -m` looks in the current folder, and the installed command should do the same.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            field = pkgutil.resolve_name(name)()
        except Exception as error:
            raise UserError(
                f"it must take no arguments and return a velocity, but gave {error!r}."
            ) from error
        if not callable(field):
            raise UserError(f"it must return a velocity(t, x), but returned {field!r:.80}.")
        return cls(name, retraced(field))

    def velocity(self, mixed_precision: bool = False) -> Field:
        if mixed_precision:
            raise UserError(f"Mixed precision is for networks that mmjax loads, not {self.kind}.")
        return self.field

    def probe(
        self, shape: tuple[int, ...], cond: PyTree | None = None, *, must_be_finite: bool = True
    ) -> list[float]:
        """Returns a few fixed projections of the velocity at fixed points, given any `cond`."""
        random = np.random.RandomState(0)
        x = jnp.asarray(random.standard_normal((2, *shape)), jnp.float32)
        directions = random.standard_normal((math.prod(shape), 4)) / math.sqrt(math.prod(shape))
        cond = jax.tree.map(lambda rows: rows[np.array([0, -1])], cond)
        try:
            with jax.default_matmul_precision("highest"):
                times = jnp.asarray(_PROBED_TIMES)
                values = np.array([_call(bind(self.field, cond), t, x) for t in times])
        except Exception as error:
            raise UserError(
                f"The velocity from {self.kind} must be JAX-traceable and take a batch of the "
                f"data's shape, {shape}, but gave {error!r:.300}."
            ) from error
        # An end may be singular, which solvers that never ask about it don't mind.
        if must_be_finite and not np.isfinite(values[1:-1]).all():
            raise UserError(f"The velocity from {self.kind} is NaN or infinite on Gaussian noise.")
        values[~np.isfinite(values)] = 0
        return (values.reshape(-1, len(directions)) @ directions).ravel().tolist()


def matching_fingerprint(probe: list[float], earlier: Iterable[list[float] | None]) -> list[float]:
    """Other devices round otherwise, which is no reason to start anew."""
    return next((other for other in earlier if other and same_outputs(probe, other)), probe)


def same_outputs(probe: list[float], other: list[float]) -> bool:
    """Whether two probes differ by no more than another machine's rounding."""
    a, b = np.reshape([probe, other], (2, len(_PROBED_TIMES), -1))
    return bool(np.all(np.linalg.norm(a - b, axis=1) <= 5e-5 * np.linalg.norm(a, axis=1)))


@eqx.filter_jit
def _call(field: Field, t: Time, x: Batch) -> Batch:
    return field(t, x)
