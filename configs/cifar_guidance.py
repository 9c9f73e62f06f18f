"""Class guidance of torchcfm's unconditional CIFAR-10 flow (the paper's A.6.2 and Figure 10).

The paper gives no settings for it. The network is its classifier's, and the schedule is tuned.
"""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar_table1")
    config.data.validation_fraction = 0.1
    config.correctors = ("guidance",)
    config.guidance.update(config.classifier, input_noise=config.guidance.input_noise)
    config.schedule.update(presets=(), max_corrections=8, features="dinov2")
    config.evaluation.update(count=10_000, features="classifier", reference="test")
    config.evaluation.solvers = ("midpoint", "rk4")
    return config
