"""Networks that map images to the features in which samples are scored."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float, UInt8
from PIL import Image

from mmjax.nets.dinov2 import DINOv2
from mmjax.nets.inception import Inception
from mmjax.pretrained.hub import (
    find_file,
    find_weights,
    model_folder,
    read_options,
    require_options,
)
from mmjax.pretrained.weights import fill, read_checkpoint, tensor_named
from mmjax.storage.cache import download
from mmjax.storage.files import file_digest
from mmjax.storage.tensors import Tensors

type Images = UInt8[np.ndarray, "batch height width channels"]

FID_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
    "weights-inception-2015-12-05-6726825d.pth"
)
FID_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"


class Extractor(NamedTuple):
    """Features are `network(prepare(images))`. `protocol` lists everything they depend on."""

    network: Partial
    prepare: Callable[[Images], np.ndarray]
    protocol: dict[str, Any]


def inception(path: str = "") -> Extractor:
    """Reads Inception weights from `path`, or by default downloads the standard FID weights."""
    file = Path(path).expanduser() if path else download(FID_URL, FID_SHA256, "inception")
    tensors = _fold_batch_norm(read_checkpoint(file))
    weights = fill(Inception(), (np.zeros((1, 8, 8, 3), np.uint8),), tensors, str)
    protocol = {"weights": file_digest(file), "resize": "TensorFlow 1 bilinear to 299"}
    return Extractor(Partial(Inception().apply, weights), _rgb, protocol)


def dinov2(name: str = "", side: int = 224, pooled_blocks: tuple[int, ...] = ()) -> Extractor:
    """Reads a DINOv2 model from a folder or the hub. The default is facebook/dinov2-small.

    Images are resized to `side`.
    """
    name = name or "facebook/dinov2-small"
    options = read_options(find_file(model_folder(name, "config.json"), "config.json"))
    require_options({"model_type": None} | options, {"model_type": "dinov2"})
    require_options(options, {"hidden_act": "gelu", "use_swiglu_ffn": False, "qkv_bias": True})
    net = DINOv2(
        width=options["hidden_size"],
        depth=options["num_hidden_layers"],
        heads=options["num_attention_heads"],
        hidden=int(options["hidden_size"] * options["mlp_ratio"]),
        patch=options["patch_size"],
        norm_epsilon=options["layer_norm_eps"],
        pooled_blocks=pooled_blocks,
    )
    file = find_weights(name, "model", "pytorch_model")
    tensors = read_checkpoint(file)
    tensors.pop("embeddings.mask_token", None)
    positions, resize = "embeddings.position_embeddings", partial(_bicubic, side=side)
    tensors[positions] = _resample_positions(tensor_named(tensors, positions), side // net.patch)
    weights = fill(net, (resize(np.zeros((1, 1, 1, 3), np.uint8)),), tensors, str)
    protocol = {"weights": file_digest(file), "resize": f"Pillow bicubic to {side}"}
    return Extractor(Partial(net.apply, weights), resize, protocol)


def _rgb(images: Images) -> Images:
    return np.broadcast_to(images, (*images.shape[:3], 3))


def _bicubic(images: Images, side: int) -> Images:
    size, method = (side, side), Image.Resampling.BICUBIC
    return np.array([Image.fromarray(image).resize(size, method) for image in _rgb(images)])


def _fold_batch_norm(tensors: Tensors) -> Tensors:
    """Folds each batch normalisation into its convolution, and drops the classifier."""
    folded = {}
    for unit in (n.removesuffix(".conv.weight") for n in tensors if n.endswith(".conv.weight")):
        names = (f"{unit}.bn.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        scale, shift, mean, variance = (tensor_named(tensors, name) for name in names)
        gain = scale / np.sqrt(variance + 1e-3)
        folded[f"{unit}.weight"] = tensors[f"{unit}.conv.weight"] * gain[:, None, None, None]
        folded[f"{unit}.bias"] = shift - mean * gain
    return folded


def _resample_positions(
    positions: Float[np.ndarray, "1 stored width"], side: int
) -> Float[np.ndarray, "1 tokens width"]:
    """Resizes the position embeddings with PyTorch's bicubic kernel, which differs from JAX's."""
    first, patches = positions[:, :1], positions[0, 1:]
    stored = math.isqrt(len(patches))
    centres = (np.arange(side)[:, None] + 0.5) * stored / side - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    kernel = np.where(d <= 1, (1.25 * d - 2.25) * d**2 + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    matrix = np.einsum("it,itj->ij", kernel, np.eye(stored)[taps.clip(0, stored - 1)])
    resized = np.kron(matrix, matrix) @ patches
    return np.concatenate([first, resized[None]], axis=1, dtype=np.float32)
