"""Two moons in the plane, where the report shows each correction as a line."""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(source="moons", standardise=False)
    config.batch_size = 5_000
    config.flow.train_steps = 4_000
    config.sampler.update(solver="midpoint", steps=2)
    config.score.net.width = config.classifier.net.width = 64
    config.score.sigma = 0.1
    config.classifier.update(sigma=0.05, pgd_steps=1)
    return config
