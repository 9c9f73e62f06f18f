"""`improve` on the flow of fashion_score.py. In that run's workdir, it reuses the flow."""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("fashion_score")
    config.correctors, config.improve.budget = (), 8.0
    # The features that judge it are seen by neither fitting nor tuning.
    config.schedule.features, config.evaluation.features = "pixels", "classifier"
    config.evaluation.solvers = ()
    return config
