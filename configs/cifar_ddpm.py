"""Google's CIFAR-10 diffusion model at 10 evaluations, corrected in an hour on two CPU cores.

It downloads the model and DINOv2-small from the Hugging Face hub, and needs no PyTorch.
"""

from ml_collections import ConfigDict

from mmjax import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(source="cifar10", flip=True)
    config.batch_size = 8
    config.flow.pretrained = "google/ddpm-cifar10-32"
    config.sampler.update(solver="midpoint", steps=5)
    # The backward marginal at the last time is the data, so nothing is inverted.
    config.diagnosis.count = 0
    config.correctors = ("score",)
    config.score.update(at_steps=(5,), sigma=0.05)
    config.score.update(train_steps=2_000, batch_size=16, checkpoint_every=500)
    config.score.net.update(kind="unet", width=32, depth=1)
    # On a few hundred samples FD is mostly bias, which blurring lowers. KID has none.
    config.schedule.update(count=192, metric="kid", max_corrections=1)
    # Samples of so few steps are smoother than real images, so denoising in reverse can help.
    config.schedule.negative_alphas = True
    config.evaluation.update(features="dinov2", count=400, reference_count=800)
    config.evaluation.update(solvers=("euler", "midpoint", "heun"), every_step_count=False)
    return config
