"""`improve` on the flow of digits.py. In that run's workdir, it reuses the flow."""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("digits")
    config.correctors, config.improve.budget = (), 8.0
    config.sampler.steps = 4
    config.schedule.features, config.evaluation.features = "pixels", "classifier"
    config.evaluation.update(count=5_000, every_step_count=False)
    return config
