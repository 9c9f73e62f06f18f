"""A sliced-Wasserstein flow on CIFAR-10.

Variants: :classes, :inpainting, and :full for the authors' sizes, as in :classes,full.
"""

from ml_collections import ConfigDict

from mmjax import swf_config


def get_config(*variants: str) -> ConfigDict:
    tasks = ("classes", "inpainting")
    config = swf_config("cifar10", variants, tasks, particles=700_000, directions=200_000_000)
    config.data.flip = True
    if "full" not in variants:
        config.swf.update(examples=10_000, ablation=False)
        config.evaluation.update(count=1_000, reference_count=1_000, features="dinov2")
    return config
