"""8x8 handwritten digits: both correctors, in under two minutes on two CPU cores."""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "digits"
    config.batch_size = 2_000
    config.flow.update(train_steps=8_000, learning_rate=5e-3)
    config.sampler.update(solver="midpoint", steps=2)
    config.marginals.forward_count = 20_000
    config.score.update(train_steps=1_000, sigma=0.1)
    config.classifier.update(
        at_steps=(2,), batch_size=64, pgd_steps=1, input_noise=0.4, clip_final=True
    )
    config.evaluation.solvers += ("dopri5",)
    return config
