"""The paper's studies on CIFAR-10, each named as a variant, as in cifar_studies:sigma,parallel.

With none named, it runs those that use published schedules. In cifar_table1.py's workdir, those
reuse that run's marginals and correctors.
"""

from ml_collections import ConfigDict

from mmjax import load_config

_PUBLISHED = ("parallel", "interpolated", "sigma", "classifier_loss", "rk4", "reference")


def get_config(*studies: str) -> ConfigDict:
    config = load_config("cifar_table1")
    config.studies = studies or _PUBLISHED
    # The paper doesn't give this network. It is the score corrector's.
    config.flow_corrector.update({k: v for k, v in config.score.items() if k != "sigma"})
    config.flow_corrector.at_steps = (-1,)
    if set(studies) - set(_PUBLISHED):
        config.data.validation_fraction = 0.1
    return config
