"""The small convolutional classifier whose features judge small images."""

import flax.linen as nn
from jaxtyping import Array, Float

from mmjax.nets.blocks import Maps, conv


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
