"""A sliced-Wasserstein flow on MNIST.

Variants: :classes, :inpainting, and :full for the authors' sizes, as in :classes,full.
"""

from ml_collections import ConfigDict

from mmjax import swf_config


def get_config(*variants: str) -> ConfigDict:
    tasks = ("classes", "inpainting")
    config = swf_config("mnist", variants, tasks, particles=250_000, directions=60_000_000)
    config.evaluation.features = "classifier"
    return config
