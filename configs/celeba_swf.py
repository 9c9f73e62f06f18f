"""A sliced-Wasserstein flow on CelebA at 64x64. Point data.source at its aligned images.

Variants: :inpainting, and :full for the authors' sizes, as in :inpainting,full.
"""

from ml_collections import ConfigDict

from mmjax import swf_config


def get_config(*variants: str) -> ConfigDict:
    tasks, source = ("inpainting",), "img_align_celeba"
    config = swf_config(source, variants, tasks, particles=250_000, directions=120_000_000)
    config.data.update(image_size=64, crop=140)
    if "full" not in variants:
        config.swf.update(ablation=False)
        config.evaluation.update(count=1_000, reference_count=1_000, features="dinov2")
    return config
