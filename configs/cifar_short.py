"""The paper's CIFAR-10 networks and both correctors, trained for minutes on one GPU.

It corrects a sampler of 10 evaluations, tunes its own schedules, and measures in DINOv2.
"""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar_classifier")
    config.data.validation_fraction, config.batch_size = 0.1, 500
    config.flow.update(train_steps=6_000, warmup_steps=300, ema_decay=0.999)
    config.sampler.update(solver="midpoint", steps=5, mixed_precision=True)
    config.marginals.update(backward_count=20_000, forward_count=20_000)

    config.correctors = ("score", "classifier")
    short = {"at_steps": (1, 3, 5), "warmup_steps": 50, "linear_decay": True, "ema_decay": 0.99}
    config.score.update(short, train_steps=1_500, learning_rate=5e-4, sigma=0.05)
    config.classifier.update(short, train_steps=500, batch_size=64, learning_rate=3e-4)

    config.schedule.update(presets=(), max_corrections=2, count=1_000, metric="kid", betas=(0.03,))
    config.evaluation.update(count=5_000, features="dinov2", reference="test")
    config.evaluation.update(reference_count=5_000, solvers=("euler", "midpoint", "ab2"))
    return config
