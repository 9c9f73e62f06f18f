"""Classifiers: a head for a UNet or an MLP, and a small network whose features score images."""

import flax.linen as nn
from jaxtyping import Array, Float

from mmjax.fields import Batch, Classes
from mmjax.nets.blocks import Maps, Times, conv
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet


class Classifier(nn.Module):
    """The trunk's features, then a convolution for images, then two linear layers.

    It returns one logit per example, or with `outputs` a row of that many logits.
    """

    trunk: UNet | MLP
    outputs: int = 0

    @nn.compact
    def __call__(
        self, t: Times, x: Batch, classes: Classes | None = None
    ) -> Float[Array, "batch *outputs"]:
        logits = nn.Dense(self.outputs or 1, name="logit")(self.features(t, x, classes))
        return logits if self.outputs else logits[:, 0]

    @nn.compact
    def features(
        self, t: Times, x: Batch, classes: Classes | None = None
    ) -> Float[Array, "batch 64"]:
        h = self.trunk.features(t, x, classes)
        if isinstance(self.trunk, UNet):
            h = nn.silu(conv(8, "conv", stride=2)(h))
        return nn.silu(nn.Dense(64, name="hidden")(h.reshape(len(x), -1)))


class FeatureClassifier(nn.Module):
    """Maps images in [-1, 1] to 128 features, and those to a logit for each class."""

    classes: int

    @nn.compact
    def __call__(self, x: Maps) -> Float[Array, "batch classes"]:
        return nn.Dense(self.classes, name="logits")(self.features(x))

    @nn.compact
    def features(self, x: Maps) -> Float[Array, "batch 128"]:
        for index, channels in enumerate((32, 64, 64)):
            x = nn.relu(conv(channels, f"conv_{index}", stride=2)(x))
        return nn.relu(nn.Dense(128, name="hidden")(x.reshape(len(x), -1)))
