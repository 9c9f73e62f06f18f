"""The blocks of a diffusion UNet, with the arithmetic of torchcfm's and diffusers'."""

import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32

from mmjax.errors import UserError
from mmjax.fields import NO_CLASS, Classes
from mmjax.nets.convolution import Maps, convolve
from mmjax.nets.precision import has_tensor_cores

# One time for the whole batch, or one for each example.
type Times = Float[Array, "*batch"]
# A scalar time gives one row, which the whole batch shares.
type Embedding = Float[Array, "#batch features"]
type Heads = Float[Array, "batch pixels heads channels"]

# The channels of a head that cuDNN's attention takes.
_FUSED = range(8, 129, 8)


def sinusoids(t: Times, size: int, slowest: float = 1e-4) -> Embedding:
    """Cosines and then sines of `t`, at frequencies that fall from 1 towards `slowest`."""
    frequencies = slowest ** (jnp.arange(size // 2) / (size // 2))
    angles = jnp.reshape(t, (-1, 1)) * frequencies
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)


def class_embedding(classes: Classes | None, count: int, size: int) -> Embedding:
    """A learned vector for each of `count` classes. NO_CLASS, or none given, is the zero vector.

    In place of a class, an example may have a row of `count` weights for those vectors.
    """
    if not count:
        raise UserError("This network knows no classes, so it takes no cond=.")
    table = nn.Embed(count, size, embedding_init=nn.initializers.normal(1), name="classes")
    if classes is not None and jnp.issubdtype(jnp.result_type(classes), jnp.floating):
        return classes @ table.embedding
    classes = jnp.reshape(NO_CLASS if classes is None else classes, (-1, 1))
    return jnp.where(classes == NO_CLASS, 0, table(classes[:, 0]))


def conv(
    channels: int, name: str, *, stride: int = 1, pad_before: int = 1, zero: bool = False
) -> nn.Conv:
    """A 3x3 convolution, padded by one at the bottom and right whatever the stride."""
    init = nn.initializers.zeros if zero else nn.initializers.lecun_normal()
    padding = [(pad_before, 1)] * 2
    return nn.Conv(
        channels,
        (3, 3),
        stride,
        padding,
        kernel_init=init,
        conv_general_dilated=convolve,
        name=name,
    )


@dataclass(frozen=True)
class Norm:
    """The group normalisation that all blocks of a network share."""

    groups: int
    epsilon: float

    def __call__(self, h: Maps, name: str) -> Maps:
        return nn.GroupNorm(self.groups, epsilon=self.epsilon, name=name)(h)


class ResidualBlock(nn.Module):
    channels: int
    normalise: Norm
    dropout: float

    @nn.compact
    def __call__(self, x: Maps, time: Embedding) -> Maps:
        h = conv(self.channels, "conv_in")(nn.silu(self.normalise(x, "norm_in")))
        h += nn.Dense(self.channels, name="time")(nn.silu(time))[:, None, None]
        h = nn.silu(self.normalise(h, "norm_out"))
        h = dropout(self, h, self.dropout)
        h = conv(self.channels, "conv_out", zero=True)(h)
        if x.shape[-1] != self.channels:
            x = nn.Dense(self.channels, name="skip")(x)
        return x + h


class AttentionBlock(nn.Module):
    heads: int
    normalise: Norm

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        batch, height, width, channels = x.shape
        qkv = nn.Dense(3 * channels, name="qkv")(self.normalise(x, "norm"))
        # Each head's query, key and value lie together: the order of the released checkpoints.
        qkv = qkv.reshape(batch, height * width, self.heads, 3, channels // self.heads)
        h = attend(*jnp.unstack(qkv, axis=3)).reshape(x.shape)
        return x + nn.Dense(channels, kernel_init=nn.initializers.zeros, name="out")(h)


def attend(query: Heads, key: Heads, value: Heads) -> Heads:
    """Scaled dot-product attention. Unfused, it takes half the time of JAX's own on a CPU."""
    if query.dtype == jnp.bfloat16 and query.shape[-1] in _FUSED and has_tensor_cores():
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    query, key, value = (part.swapaxes(1, 2) for part in (query, key, value))
    wide = jnp.promote_types(query.dtype, jnp.float32)
    logits = jnp.matmul(query, key.mT, preferred_element_type=wide) / math.sqrt(key.shape[-1])
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # Dividing last spares a pass over all pairs of pixels.
    mixed = weights.astype(value.dtype) @ value / weights.sum(axis=-1, keepdims=True)
    return mixed.astype(value.dtype).swapaxes(1, 2)


def dropout(module: nn.Module, h: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Zeroes a fraction `rate` of `h` and scales up the rest, if `module` has a "dropout" key.

    Its masks are cheap to draw, and the same on any devices. On a CPU, JAX's default generator
    takes several times as long as a simple hash. Its Philox is faster, but fails to compile for
    several devices.
    """
    if not rate or not module.has_rng("dropout"):
        return h
    first, second = jax.random.bits(module.make_rng("dropout"), (2,), jnp.uint32)
    indices = jnp.arange(h.size, dtype=jnp.uint32).reshape(h.shape)
    # With one round, every mask would be a shifted copy of one sequence.
    bits = _hash(_hash(indices + first) ^ second)
    return jnp.where(bits >= np.uint32(rate * 2**32), h / (1 - rate), 0)


def _hash(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half the output bits."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
