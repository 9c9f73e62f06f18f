"""A flow that a function of the user's returns, named as `module:function`."""

import pkgutil
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from mmjax.errors import UserError, explaining
from mmjax.fields import Field
from mmjax.flows.flow import Flow, retraced

FUNCTION_NAME = re.compile(r"(\w+\.)*\w+:\w+")


@dataclass(frozen=True)
class UserFlow:
    """Its weights can't be seen or stored, so it is known by its name and its fingerprint."""

    kind: str
    field: Flow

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
