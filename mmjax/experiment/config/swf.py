"""What the configs of sliced-Wasserstein flows share: their variants."""

from ml_collections import ConfigDict

from mmjax.errors import UserError
from mmjax.experiment.config.defaults import default_config


def swf_config(
    source: str, variants: tuple[str, ...], tasks: tuple[str, ...], **full: int
) -> ConfigDict:
    """A variant is one of `tasks`, or `full` for the authors' sizes in place of a CPU's."""
    chosen = [variant for variant in variants if variant != "full"]
    if len(chosen) > 1 or not set(chosen) <= set(tasks):
        raise UserError(f"Its variants are full, smoke and one of: {', '.join(tasks)}.")
    config = default_config()
    config.method, config.data.source, config.batch_size = "swf", source, 2_000
    config.swf.update(task=chosen[0] if chosen else "unconditional", ablation=not chosen)
    config.swf.update(examples=20_000, particles=20_000)
    config.evaluation.count = 5_000
    if "full" in variants:
        config.swf.update(full, examples=0)
        config.evaluation.update(count=50_000, features="inception", reference="train")
        # FID needs all the training images, and only inpainting needs any held out.
        config.data.validation_fraction *= config.swf.task == "inpainting"
    return config
