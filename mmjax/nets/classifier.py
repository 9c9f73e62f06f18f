"""The head that turns a UNet or an MLP into a classifier."""

import flax.linen as nn
from jaxtyping import Array, Float

from mmjax.fields import Batch, Classes
from mmjax.nets.blocks import conv
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet


class Classifier(nn.Module):
    """The trunk's features, a convolution for images, and two linear layers.

    It gives one logit an example, or with `outputs` a row of that many.
    """

    trunk: UNet | MLP
    outputs: int = 0

    @nn.compact
    def __call__(
        self, t: Float[Array, "*batch"], x: Batch, classes: Classes | None = None
    ) -> Float[Array, "batch *outputs"]:
        logits = nn.Dense(self.outputs or 1, name="logit")(self.features(t, x, classes))
        return logits if self.outputs else logits[:, 0]

    @nn.compact
    def features(
        self, t: Float[Array, "*batch"], x: Batch, classes: Classes | None = None
    ) -> Float[Array, "batch 64"]:
        h = self.trunk.features(t, x, classes)
        if isinstance(self.trunk, UNet):
            h = nn.silu(conv(8, "conv", stride=2)(h))
        return nn.silu(nn.Dense(64, name="hidden")(h.reshape(len(x), -1)))
