"""Dropout whose masks are cheap to draw, and the same on any devices.

On a CPU, JAX's default generator takes several times as long as a simple hash. Its Philox is
faster, but fails to compile for several devices.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32


def dropout(module: nn.Module, h: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
    """Zeroes a fraction `rate` of `h` and scales up the rest, if `module` has a "dropout" key."""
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
