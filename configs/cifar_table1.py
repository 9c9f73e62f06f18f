"""The paper's Table 1: both correctors on torchcfm's released OT-CFM flow, judged by FID.

Its I-CFM column is --config.flow.pretrained=cfm_cifar10_weights_step_400000.pt.
"""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar_classifier")
    config.flow.pretrained = "otcfm_cifar10_weights_step_400000.pt"
    config.correctors = ("score", "classifier")
    config.schedule.presets += load_config("cifar_score").schedule.presets
    config.evaluation.solvers += ("dopri5",)
    return config
