"""From a config's network sections to Linen modules and training recipes."""

import dataclasses
from typing import Any

from ml_collections import ConfigDict

from mmjax.fields import Scalar
from mmjax.fitting.training import Recipe
from mmjax.flows.loss import flow_matching_loss
from mmjax.nets import NETS
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet


def build_net(section: ConfigDict, classes: int = 0) -> MLP | UNet:
    kind = NETS[section.net.kind]
    return kind(**_fields_of(kind, section.net), classes=classes)


def build_recipe(section: ConfigDict) -> Recipe:
    return Recipe(**_fields_of(Recipe, section))


def training_inputs(section: ConfigDict) -> dict[str, Any]:
    """Returns the settings of the network and the recipe that the trained weights depend on."""
    net = {"kind": section.net.kind} | _fields_of(NETS[section.net.kind], section.net)
    recipe = _fields_of(Recipe, section)
    del recipe["checkpoint_every"]
    return {"net": net} | recipe


def flow_loss(*arguments: Any, **path: Any) -> dict[str, Scalar]:
    return {"flow_matching": flow_matching_loss(*arguments, **path)}


def _fields_of(kind: type, settings: ConfigDict) -> dict[str, Any]:
    return {f.name: settings[f.name] for f in dataclasses.fields(kind) if f.name in settings}
