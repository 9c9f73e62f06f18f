"""The kinds of pretrained model that a name can stand for."""

from collections.abc import Callable

from mmjax.errors import UserError
from mmjax.fields import Field
from mmjax.flows.flow import retraced
from mmjax.pretrained.diffusers import read_diffusers
from mmjax.pretrained.network import NetworkFlow
from mmjax.pretrained.torchcfm import RELEASED, read_torchcfm
from mmjax.pretrained.user import UserFlow
from mmjax.storage.paths import as_path


def is_checkpoint(name: str) -> bool:
    return as_path(name).is_file() or name in RELEASED


def _read_checkpoint(name: str) -> NetworkFlow | None:
    return read_torchcfm(name, ema=True, heads=0, head_channels=0) if is_checkpoint(name) else None


MODEL_FAMILIES: dict[str, Callable[[str], Field | NetworkFlow | None]] = {
    "diffusers": read_diffusers,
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
