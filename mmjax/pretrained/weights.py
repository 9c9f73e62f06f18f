"""Converts PyTorch's files and layouts to the weights of a Linen module."""

from collections.abc import Callable, Mapping
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from mmjax.errors import UserError
from mmjax.fields import Arguments, field_arguments
from mmjax.nets.unet import UNet
from mmjax.pretrained.torch_files import read_torch_file
from mmjax.storage.tensors import Tensors, read_safetensors


def read_checkpoint(path: Path) -> Tensors:
    """Returns a file's floating-point tensors by dotted name, in float32. It runs no code."""
    if path.suffix == ".safetensors":
        tensors, _ = read_safetensors(path)
        return {name: tensor.astype(np.float32, copy=False) for name, tensor in tensors.items()}
    return read_torch_file(path)


def fill(
    network: nn.Module, example: Arguments, tensors: Tensors, rename: Callable[[str], str]
) -> Tensors:
    """Returns the weights of `network`, which must use each of `tensors` exactly once.

    `example` holds arguments for the network. `rename` maps a layer's dotted path to PyTorch's name
    for that layer.
    """
    shapes = jax.eval_shape(network.init, jax.random.key(0), *example)["params"]
    unused, weights = dict(tensors), {}
    for (*layer, kind), like in flatten_dict(shapes).items():
        ending = "weight" if kind in ("kernel", "scale", "embedding") else kind
        name = f"{rename('.'.join(layer))}.{ending}".lstrip(".")
        tensor = tensor_named(unused, name)
        del unused[name]
        weights[*layer, kind] = _as_kernel(tensor, like.ndim) if kind == "kernel" else tensor
        if weights[*layer, kind].shape != like.shape:
            raise UserError(f"its tensor {name}, of shape {tensor.shape}, doesn't fit the rest.")
    if unused:
        raise UserError(f"its tensor {min(unused)} belongs to a layer that is not supported.")
    return {"params": unflatten_dict(weights)}


def fill_unet(
    net: UNet, channels: int, tensors: Tensors, blocks: Mapping[str, str], layers: Mapping[str, str]
) -> Tensors:
    """`fill` for a UNet. A layer's PyTorch name is `blocks[its block] + layers[its own name]`."""

    def rename(layer: str) -> str:
        block, _, inner = layer.partition(".")
        return blocks[block] + layers[inner]

    return fill(net, field_arguments((8, 8, channels)), tensors, rename)


def tensor_named(tensors: Tensors, name: str) -> np.ndarray:
    if name not in tensors:
        raise UserError(f"it lacks the tensor {name}.")
    return tensors[name]


def _as_kernel(tensor: np.ndarray, ndim: int) -> np.ndarray:
    """Transposes [out, in, *window] to [*window, in, out]. A 1x1 kernel may become dense."""
    if ndim == 2 and set(tensor.shape[2:]) == {1}:
        tensor = tensor.reshape(tensor.shape[:2])
    return np.moveaxis(tensor, (0, 1), (-1, -2)) if tensor.ndim > 1 else tensor
