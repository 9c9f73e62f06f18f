"""Fashion-MNIST with a score corrector, sized to half an hour on two CPU cores."""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "fashion_mnist"
    config.batch_size = 100
    config.flow.update(train_steps=3_000, batch_size=64, learning_rate=2e-3, checkpoint_every=500)
    config.flow.net.update(kind="unet", width=64, depth=1, fold=4)
    config.sampler.update(solver="midpoint", steps=4)
    config.marginals.backward_count = 10_000
    config.correctors = ("score",)
    config.score.update(train_steps=1_500, batch_size=64, checkpoint_every=500)
    config.score.update(at_steps=(2, 3, 4), sigma=0.05)
    config.score.net.update(kind="unet", width=16, depth=1, fold=2)
    config.schedule.update(count=2_000, max_corrections=2, betas=(0.05,))
    config.evaluation.update(count=5_000, every_step_count=False)
    return config
