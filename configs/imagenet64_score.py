"""ImageNet-64 with the score corrector, at the paper's settings (its Tables 2, 8, 9 and 12).

Its backward marginals take 378 GB. The variant :interpolated stores only their two ends.
"""

from ml_collections import ConfigDict

from mmjax import UserError, load_config


def get_config(*variants: str) -> ConfigDict:
    if set(variants) - {"interpolated"}:
        raise UserError("Its variants are interpolated and smoke.")
    config = load_config("cifar_score")
    config.data.update(source="tfds:imagenet_resized/64x64", flip=False)
    config.sampler.steps = 5
    config.marginals.interpolate = bool(variants)

    for section in (config.flow, config.score):
        section.update(batch_size=512, learning_rate=1e-4, warmup_steps=0, linear_decay=False)
        section.microbatch = 16
        section.net.update(width=192, attention_levels=(1, 2, 3), head_channels=64, dropout=0.0)
    config.flow.train_steps = 600_000
    config.flow.net.update(depth=3, multipliers=(1, 2, 3, 4))
    config.score.sigma = 0.05
    config.score.net.update(depth=2, multipliers=(1, 2, 3, 2))

    config.schedule.presets = ("imagenet64_score_1", "imagenet64_score_2", "imagenet64_score_6")
    config.evaluation.update(solvers=("midpoint", "rk4"), plain_budgets=(24, 28, 32))
    return config
