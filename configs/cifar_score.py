"""CIFAR-10 with the score corrector, at the paper's settings (its Tables 8, 9 and 11).

It downloads the data and the FID weights. It trains the flow, unless --config.flow.pretrained
names one, as cifar_table1.py does.
"""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(source="cifar10", flip=True, validation_fraction=0.0)

    unet = {"kind": "unet", "width": 128, "dropout": 0.1, "attention_levels": (1,)}
    unet |= {"groups": 32, "fold": 1, "time_scale": 1.0}
    # The paper gives no clipping or EMA. These are torchcfm's, whose flows it corrects.
    training = {"batch_size": 128, "clip_norm": 1.0, "ema_decay": 0.9999, "checkpoint_every": 5_000}

    config.flow.update(training, train_steps=400_000, learning_rate=5e-4, warmup_steps=5_000)
    config.flow.mixed_precision = True
    config.flow.net.update(unet, depth=2, multipliers=(1, 2, 2, 2), head_channels=64)
    config.sampler.update(solver="rk4", steps=10)

    for corrector in (config.score, config.classifier):
        corrector.update(training, train_steps=100_000, warmup_steps=0, linear_decay=False)
        corrector.net.update(unet, depth=1, multipliers=(1, 2, 1, 2), head_channels=32)
    config.correctors = ("score",)
    config.score.update(learning_rate=2e-4, sigma=0.005)

    # The paper's protocol: its published schedules, scored against the training set.
    config.schedule.presets = ("cifar10_score_1", "cifar10_score_3", "cifar10_score_11")
    config.schedule.max_corrections = 0
    config.evaluation.update(count=50_000, reference="train", every_step_count=False)
    config.evaluation.features = "inception"
    return config
