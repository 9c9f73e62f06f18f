"""Networks in Flax Linen."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from mmjax.errors import look_up
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet

# The networks that a flow or a corrector can be.
NETS: dict[str, type[MLP] | type[UNet]] = {"mlp": MLP, "unet": UNet}
# Images of up to this many numbers, such as 12 x 12 grey ones, are treated as rows.
_MOST_FOR_AN_MLP = 144
_MOST_CHANNELS = 16


def build_network(settings: Mapping[str, Any], classes: int = 0, conditions: int = 0) -> MLP | UNet:
    """Returns the network of `settings["kind"]`, with those of the settings that it has."""
    kind = look_up(NETS, settings["kind"], "network")
    own = fields_of(kind, {**settings, "conditions": conditions})
    own |= {name: tuple(value) for name, value in own.items() if isinstance(value, list)}
    return kind(**own, classes=classes)


def fields_of(kind: type, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of `settings` that are fields of the dataclass `kind`."""
    return {f.name: settings[f.name] for f in dataclasses.fields(kind) if f.name in settings}


def suits_unet(shape: tuple[int, ...]) -> bool:
    """Whether examples of `shape` are images, with their channels last, too large for an MLP."""
    return len(shape) == 3 and shape[2] <= _MOST_CHANNELS and math.prod(shape) > _MOST_FOR_AN_MLP
