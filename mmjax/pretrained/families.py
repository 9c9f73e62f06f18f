"""The kinds of model that a name can stand for, and flows that are the user's own code."""

import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from mmjax.errors import UserError, explaining
from mmjax.fields import Field
from mmjax.flows.flow import Flow, retraced
from mmjax.pretrained.diffusers import read_diffusers
from mmjax.pretrained.network import NetworkFlow
from mmjax.pretrained.pipelines import needs_pytorch, read_pipeline
from mmjax.pretrained.torchcfm import RELEASED, read_torchcfm
from mmjax.storage.paths import as_path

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


def is_checkpoint(name: str) -> bool:
    return as_path(name).is_file() or name in RELEASED


def _read_checkpoint(name: str) -> NetworkFlow | None:
    return read_torchcfm(name, ema=True, heads=0, head_channels=0) if is_checkpoint(name) else None


MODEL_FAMILIES: dict[str, Callable[[str], Field | NetworkFlow | None]] = {
    "diffusers": lambda name: read_pipeline(name) if needs_pytorch(name) else read_diffusers(name),
    "torchcfm": _read_checkpoint,
}
"""The readers behind `load_flow` and `flow.pretrained`. Later entries are asked first.

A reader takes a model's name, and returns its velocity, or None if the name is not of its family.

Example:
    >>> mmjax.MODEL_FAMILIES["toy"] = lambda name: velocity if name == "toy" else None
    >>> mmjax.load_flow("toy")(0.5, x0).shape
    (64, 2)
    >>> del mmjax.MODEL_FAMILIES["toy"]
"""


def read_model(name: str) -> NetworkFlow | UserFlow:
    for read in reversed(MODEL_FAMILIES.values()):
        if (model := read(name)) is not None:
            return model if isinstance(model, NetworkFlow) else UserFlow(name, retraced(model))
    raise UserError("no model family knows that name.")
