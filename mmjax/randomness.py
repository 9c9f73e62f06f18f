"""Random numbers that depend on a sample's index, never on the batch that it is in."""

import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Key, PRNGKeyArray

from mmjax.errors import UserError


def derive_seed(seed: int, purpose: str) -> int:
    """Returns a separate seed for each purpose, so that tuning and reporting share no noise."""
    return zlib.crc32(f"{purpose} {seed}".encode())


def seed_of(key: PRNGKeyArray) -> int:
    return int(jax.random.bits(key, dtype=np.uint32))


@jax.jit
def sample_keys(key: PRNGKeyArray, indices: Int[ArrayLike, " batch"]) -> Key[Array, " batch"]:
    """Returns one key for each sample index."""
    return jax.vmap(jax.random.fold_in, in_axes=(None, 0))(key, jnp.asarray(indices))


def one_key_each(key: PRNGKeyArray, count: int) -> Key[Array, " batch"]:
    """Returns `count` keys, given either one key or already one key for each sample."""
    if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.wrap_key_data(key)
    if key.shape not in [(), (count,)]:
        raise UserError(f"Give one key, or one for each of {count} samples, not {key.shape}.")
    return key if key.ndim else sample_keys(key, np.arange(count))


@partial(jax.jit, static_argnames="shape")
def normal(
    keys: Key[Array, " batch"], stream: Int[ArrayLike, ""], shape: tuple[int, ...]
) -> Float[Array, "batch *shape"]:
    """Draws standard normal noise for each key. Different streams are independent."""
    stream_keys = jax.vmap(jax.random.fold_in, in_axes=(0, None))(keys, stream)
    return jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(stream_keys)


def source_noise(
    keys: Key[Array, " batch"], shape: tuple[int, ...]
) -> Float[Array, "batch *shape"]:
    """Draws the noise that samples start from. It is stream 0, and corrections use the others."""
    return normal(keys, 0, shape)
