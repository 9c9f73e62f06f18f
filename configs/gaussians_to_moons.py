"""A flow from one data set to another, as between the cell populations of two days."""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("moons")
    config.flow.update(source="eight_gaussians", coupling="exact")
    config.data.standardise = True
    return config
