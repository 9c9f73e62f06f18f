"""8x8 handwritten digits: all three correctors, in about two minutes on two CPU cores."""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "digits"
    config.batch_size = 2_000
    config.flow.update(train_steps=16_000, learning_rate=5e-3)
    config.sampler.update(solver="midpoint", steps=1)
    config.marginals.forward_count = 20_000
    config.score.update(at_steps=(1,), train_steps=1_000, sigma=0.1)
    # With 1,222 training images, the classifier needs blurred inputs not to learn them by heart.
    config.classifier.update(at_steps=(1,), input_noise=0.6, clip_final=True)
    config.classifier.update(train_steps=3_000, batch_size=64, pgd_steps=1, pgd_radius=0.005)
    config.classifier.net.update(width=96, depth=1)
    config.correctors += ("sliced",)
    config.sliced.update(directions=2_200, windows=(8, 4, 2, 1), knots=8)
    config.schedule.count = 6_000
    config.evaluation.solvers += ("dopri5",)
    config.evaluation.plain_budgets = (8,)
    return config
