"""`improve` on Google's CIFAR-10 diffusion model, with as few samples as two CPU cores allow."""

from ml_collections import ConfigDict

from mmjax import load_config


def get_config() -> ConfigDict:
    config = load_config("cifar_ddpm")
    # The run's own sampler is not improve's rival, so it is the cheapest.
    config.correctors, config.sampler.steps = (), 1
    config.improve.update(budget=8.0, count=640, solvers=("ab2",))
    config.schedule.features = "pixels"
    config.evaluation.update(count=256, solvers=())
    return config
