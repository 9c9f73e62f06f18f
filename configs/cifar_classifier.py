"""CIFAR-10 with the robust classifier, at the paper's settings (its Tables 8 to 10).

In cifar_score.py's workdir, it reuses that run's flow and backward marginals.
"""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar_score")
    config.correctors = ("classifier",)
    # The paper gives no PGD settings, so these two are ours.
    config.classifier.update(learning_rate=1e-4, sigma=0.01, pgd_radius=0.005, pgd_steps=2)
    config.schedule.presets = tuple(f"cifar10_classifier_{count}" for count in (1, 3, 5, 11))
    return config
