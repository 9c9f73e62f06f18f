"""The paper's studies on CIFAR-10, each named as a variant, as in cifar_studies:sigma,parallel.

With none named, it runs those that need no tuning, and in cifar_table1.py's workdir reuses that
run's marginals and correctors. The others hold out 5,000 images, so their correctors are trained
anew and their figures are not FID.
"""

from ml_collections import ConfigDict

from mmjax import load_config

_UNTUNED = (
    *("parallel", "interpolated", "sigma", "classifier_loss"),
    *("flow_corrector", "rk4", "reference"),
)


def get_config(*studies: str) -> ConfigDict:
    config = load_config("cifar_table1")
    config.studies = studies or _UNTUNED
    # The paper doesn't give this network. It is the score corrector's.
    config.flow_corrector.update({k: v for k, v in config.score.items() if k != "sigma"})
    config.flow_corrector.at_steps = (-1,)
    if set(studies) - set(_UNTUNED):
        config.data.validation_fraction = 0.1
    return config
