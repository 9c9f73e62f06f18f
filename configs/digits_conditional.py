"""A class-conditional flow on the digits, with label-aware OT and classifier-free guidance."""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("digits")
    config.flow.conditional = True
    config.sampler.update(steps=2, guidance_scale=1.2)
    config.score.at_steps, config.classifier.at_steps = (), (-1,)
    config.schedule.features, config.evaluation.features = "pixels", "classifier"
    config.evaluation.update(count=5_000, solvers=("euler", "midpoint"), plain_budgets=())
    return config
