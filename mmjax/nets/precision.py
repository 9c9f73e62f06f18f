"""Mixed precision: layers compute in bfloat16, while weights and states stay in float32."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from mmjax.fields import Batch


def has_tensor_cores() -> bool:
    """Whether this is an NVIDIA GPU from Ampere on, with bfloat16 and fused attention."""
    device = jax.local_devices()[0]
    return "NVIDIA" in device.device_kind and float(device.compute_capability) >= 8


def has_bfloat16() -> bool:
    return jax.default_backend() == "tpu" or has_tensor_cores()


def apply_in_bfloat16(
    net: nn.Module, weights: PyTree, t: Array, x: Batch, *cond: PyTree, **options: Any
) -> Batch:
    """`net.apply` for a UNet. The time keeps its precision until it has been embedded."""
    weights, rounded = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (weights, x))
    return jnp.asarray(net.apply(weights, t, rounded, *cond, **options), x.dtype)
