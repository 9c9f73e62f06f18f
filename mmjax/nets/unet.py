"""The paper's UNet, for images of any size. The defaults are its CIFAR-10 flow."""

import flax.linen as nn
import jax.numpy as jnp
from einops import rearrange, repeat

from mmjax.fields import Classes
from mmjax.nets import blocks
from mmjax.nets.blocks import AttentionBlock, Maps, Norm, ResidualBlock, Times, conv


class UNet(nn.Module):
    """Maps a time and NHWC images to an array of the images' shape.

    Attributes:
        width: The channels at the first level.
        depth: The residual blocks at each level on the way down. The way up has one more.
        multipliers: Each level's channels divided by `width`. Each level halves the resolution.
        attention_levels: The levels with attention, from 0. The middle block always has attention.
        head_channels: The channels of one attention head.
        groups: The groups of GroupNorm. A group needs several channels, because normalising a
            single channel removes the time embedding that was added to it.
        dropout: The dropout rate. It applies only when `apply` is given a "dropout" key.
        fold: The side of the pixel squares that are first folded into channels (space-to-depth). A
            CPU is slow with few channels at full resolution, so 2 suits small models.
        time_scale: Multiplies t before its embedding. torchcfm's checkpoints use 1.
        heads: A number of attention heads for all levels, in place of `head_channels`.
        norm_epsilon: Added to a group's variance.
        slowest_frequency: The lowest frequency of the time embedding.
        downsample_padding: The zero padding at the top and left of a downsampling convolution.
        classes: The number of classes that the network can be conditioned on.
        remat: The gradient keeps only each block's input, and recomputes the rest.
    """

    width: int = 128
    depth: int = 2
    multipliers: tuple[float, ...] = (1, 2, 2, 2)
    attention_levels: tuple[int, ...] = (1,)
    head_channels: int = 64
    groups: int = 32
    dropout: float = 0.1
    fold: int = 1
    time_scale: float = 1.0
    heads: int = 0
    norm_epsilon: float = 1e-5
    slowest_frequency: float = 1e-4
    downsample_padding: int = 1
    classes: int = 0
    remat: bool = False

    @nn.compact
    def __call__(self, t: Times, x: Maps, classes: Classes | None = None) -> Maps:
        _, height, width, channels = x.shape
        h = conv(channels * self.fold**2, "conv_out", zero=True)(self.features(t, x, classes))
        h = rearrange(h, "b h w (i j c) -> b (h i) (w j) c", i=self.fold, j=self.fold)
        return h[:, :height, :width]

    @nn.compact
    def features(self, t: Times, x: Maps, classes: Classes | None = None) -> Maps:
        """Returns the activations that the last layer reads."""
        time = blocks.sinusoids(t * self.time_scale, self.width, self.slowest_frequency)
        time = nn.Dense(4 * self.width, name="time_in")(time.astype(x.dtype))
        time = nn.Dense(4 * self.width, name="time_out")(nn.silu(time))
        if self.classes or classes is not None:
            time += blocks.class_embedding(classes, self.classes, 4 * self.width)
        normalise = Norm(self.groups, self.norm_epsilon)
        channels = [round(self.width * multiplier) for multiplier in self.multipliers]
        residual = nn.remat(ResidualBlock) if self.remat else ResidualBlock
        attention = nn.remat(AttentionBlock) if self.remat else AttentionBlock

        def block(h: Maps, level: int, name: str, attend: bool) -> Maps:
            h = residual(channels[level], normalise, self.dropout, name=name)(h, time)
            if attend:
                heads = self.heads or channels[level] // self.head_channels
                h = attention(heads, normalise, name=f"{name}_attention")(h)
            return h

        levels = range(len(self.multipliers))
        h = conv(channels[0], "conv_in")(self._folded(x))
        skips = [h]
        for level in levels:
            for index in range(self.depth):
                h = block(h, level, f"down_{level}_{index}", level in self.attention_levels)
                skips.append(h)
            if level != levels[-1]:
                name, padding = f"downsample_{level}", self.downsample_padding
                h = conv(channels[level], name, stride=2, pad_before=padding)(h)
                skips.append(h)

        h = block(h, levels[-1], "middle_0", attend=True)
        h = block(h, levels[-1], "middle_1", attend=False)

        for level in reversed(levels):
            for index in range(self.depth + 1):
                h = jnp.concatenate([h, skips.pop()], axis=-1)
                h = block(h, level, f"up_{level}_{index}", level in self.attention_levels)
            if level != 0:
                _, height, width, _ = skips[-1].shape
                h = repeat(h, "b h w c -> b (h 2) (w 2) c")[:, :height, :width]
                h = conv(channels[level], f"upsample_{level}")(h)
        return nn.silu(normalise(h, "norm_out"))

    def _folded(self, x: Maps) -> Maps:
        _, height, width, _ = x.shape
        x = jnp.pad(x, [(0, 0), (0, -height % self.fold), (0, -width % self.fold), (0, 0)])
        return rearrange(x, "b (h i) (w j) c -> b h w (i j c)", i=self.fold, j=self.fold)
