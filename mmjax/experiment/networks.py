"""From a config's network sections to Linen modules and trainers."""

import dataclasses
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from mmjax.fields import Scalar, field_arguments
from mmjax.flows.loss import flow_matching_loss
from mmjax.nets import NETS
from mmjax.training.step import Loss, TrainConfig, Trainer


def build_trainer(
    section: ConfigDict, net: nn.Module, shape: tuple[int, ...], loss: Loss, seed: int
) -> Trainer:
    train_config, options = (
        TrainConfig(**_fields_of(TrainConfig, section)),
        _fields_of(Trainer, section),
    )
    return Trainer(net, field_arguments(shape), loss, train_config, seed, **options)


def training_inputs(section: ConfigDict) -> dict[str, Any]:
    """Returns the settings of the network and the training that the trained weights depend on."""
    net = {"kind": section.net.kind} | _fields_of(NETS[section.net.kind], section.net)
    train_config = _fields_of(TrainConfig, section)
    net.pop("remat", None)
    del train_config["checkpoint_every"]
    return {"net": net} | train_config


def flow_loss(*arguments: Any, **path: Any) -> dict[str, Scalar]:
    return {"flow_matching": flow_matching_loss(*arguments, **path)}


def _fields_of(kind: type, settings: ConfigDict) -> dict[str, Any]:
    return {f.name: settings[f.name] for f in dataclasses.fields(kind) if f.name in settings}
