"""The head that turns a UNet or an MLP into a binary classifier."""

import flax.linen as nn
from jaxtyping import Array, Float

from mmjax.fields import Batch
from mmjax.nets.blocks import conv
from mmjax.nets.mlp import MLP
from mmjax.nets.unet import UNet


class Classifier(nn.Module):
    """One logit an example: the trunk's features, a convolution for images, two linear layers."""

    trunk: UNet | MLP

    @nn.compact
    def __call__(self, t: Float[Array, "*batch"], x: Batch) -> Float[Array, " batch"]:
        h = self.trunk.features(t, x)
        if isinstance(self.trunk, UNet):
            h = nn.silu(conv(8, "conv", stride=2)(h))
        h = nn.silu(nn.Dense(64, name="hidden")(h.reshape(len(x), -1)))
        return nn.Dense(1, name="logit")(h)[:, 0]
