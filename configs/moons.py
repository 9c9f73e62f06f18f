"""Two moons in the plane with an I-CFM flow, where the report shows each correction as a line."""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(source="moons", standardise=False)
    config.batch_size = 5_000
    # Here an OT-CFM flow is already as close to the test set as real data is.
    config.flow.update(coupling="independent", train_steps=4_000, batch_size=256)
    config.sampler.update(solver="midpoint", steps=2)
    config.score.update(at_steps=(1, 2), sigma=0.1)
    config.classifier.update(at_steps=(1, 2), sigma=0.05, pgd_steps=1)
    config.score.net.width = config.classifier.net.width = 64
    return config
