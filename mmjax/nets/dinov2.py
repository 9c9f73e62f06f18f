"""DINOv2's vision transformer. Layers have the names that its files on the hub give them."""

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, UInt8

from mmjax.nets.blocks import attend

_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Tokens = Float[Array, "batch tokens width"]


class DINOv2(nn.Module):
    """Maps RGB images, whose sides are multiples of `patch`, to the class token's features.

    Attributes:
        pooled_blocks: After these numbers of blocks, the mean of the normalised patch tokens is
            appended to the features. It describes texture, where the class token describes objects.
    """

    width: int
    depth: int
    heads: int
    hidden: int
    patch: int
    norm_epsilon: float
    pooled_blocks: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, images: UInt8[Array, "batch side side 3"]) -> Float[Array, "batch size"]:
        x = (images / 255 - jnp.array(_IMAGENET_MEAN)) / jnp.array(_IMAGENET_STD)
        name = "embeddings.patch_embeddings.projection"
        h = nn.Conv(self.width, (self.patch, self.patch), self.patch, "VALID", name=name)(x)
        h = h.reshape(len(h), -1, self.width)
        first = self._learned("embeddings.cls_token", 1, 1)
        h = jnp.concatenate([first.repeat(len(h), axis=0), h], axis=1)
        h += self._learned("embeddings.position_embeddings", 1, h.shape[1])
        pooled = []
        for index in range(self.depth):
            if index in self.pooled_blocks:
                pooled.append(nn.standardize(h[:, 1:]).mean(axis=1))
            # Only the class token is read from the last block.
            h = self._block(h, f"encoder.layer.{index}", 1 if index == self.depth - 1 else None)
        return jnp.hstack([self._normalise(h[:, 0], "layernorm"), *pooled])

    @nn.nowrap
    def _block(self, h: Tokens, name: str, outputs: int | None) -> Tokens:
        def project(part: str, x: Tokens) -> Float[Array, "batch tokens heads size"]:
            x = nn.Dense(self.width, name=f"{name}.attention.attention.{part}")(x)
            return rearrange(x, "b t (heads size) -> b t heads size", heads=self.heads)

        x, h = self._normalise(h, f"{name}.norm1"), h[:, :outputs]
        query, key, value = project("query", x[:, :outputs]), project("key", x), project("value", x)
        x = attend(query, key, value).reshape(h.shape)
        x = nn.Dense(self.width, name=f"{name}.attention.output.dense")(x)
        h += x * self._learned(f"{name}.layer_scale1.lambda1")
        x = nn.Dense(self.hidden, name=f"{name}.mlp.fc1")(self._normalise(h, f"{name}.norm2"))
        x = nn.Dense(self.width, name=f"{name}.mlp.fc2")(nn.gelu(x, approximate=False))
        return h + x * self._learned(f"{name}.layer_scale2.lambda1")

    @nn.nowrap
    def _normalise(self, h: Float[Array, "... width"], name: str) -> Float[Array, "... width"]:
        return nn.LayerNorm(self.norm_epsilon, name=name)(h)

    @nn.nowrap
    def _learned(self, name: str, *axes: int) -> Float[Array, "*axes width"]:
        return self.param(name, nn.initializers.zeros, (*axes, self.width))
