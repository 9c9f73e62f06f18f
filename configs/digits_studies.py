"""Every study of the paper, on one flow of the digits. Variants pick some, as in :sigma,grid."""

from ml_collections import ConfigDict

from mmjax import load_config

_STUDIES = (
    *("alone", "cumulative", "repeated", "grid", "sigma", "classifier_loss"),
    *("parallel", "interpolated", "flow_corrector", "rk4", "reference"),
)


def get_config(*studies: str) -> ConfigDict:
    config = load_config("digits")
    config.studies = studies or _STUDIES
    config.sampler.steps = 4
    config.correctors = ("score", "classifier")
    config.score.at_steps = config.classifier.at_steps = ()
    config.classifier.train_steps = 4_000
    config.schedule.count = 2_000
    config.evaluation.update(solvers=("midpoint", "rk4"), plain_budgets=())
    return config
