"""Class guidance of an unconditional flow on the digits, in a few minutes on two CPU cores."""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("digits")
    config.sampler.steps = 4
    config.correctors = ("guidance",)
    config.guidance.update(train_steps=4_000, pgd_steps=1, clip_final=True)
    config.schedule.update(count=2_000, max_corrections=6)
    # The classifier that judges the classes is seen by neither training nor tuning.
    config.schedule.features, config.evaluation.features = "pixels", "classifier"
    config.evaluation.update(count=5_000, solvers=("midpoint",), plain_budgets=())
    return config
