"""Diffusion models that diffusers saved: a UNet2DModel and its noise schedule."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from einops import rearrange
from jaxtyping import Float
from scipy.special import expit

from mmjax.errors import UserError
from mmjax.flows.adapters import PREDICTIONS
from mmjax.nets.unet import UNet
from mmjax.pretrained.hub import (
    find_file,
    find_weights,
    model_folder,
    read_options,
    require_options,
)
from mmjax.pretrained.network import NetworkFlow
from mmjax.pretrained.weights import fill_unet, read_checkpoint
from mmjax.storage.tensors import Tensors

_WEIGHTS = ("unet/diffusion_pytorch_model", "diffusion_pytorch_model")
_UNET = ("unet/config.json", "config.json")
_SCHEDULER = ("scheduler/scheduler_config.json", "scheduler_config.json")

# diffusers' defaults. Options in _FREE may have other values, and those in _FIXED may not.
_FREE: dict[str, Any] = {
    "sample_size": None,
    "in_channels": 3,
    "out_channels": 3,
    "freq_shift": 0,
    "flip_sin_to_cos": True,
    "down_block_types": ["DownBlock2D", *["AttnDownBlock2D"] * 3],
    "up_block_types": [*["AttnUpBlock2D"] * 3, "UpBlock2D"],
    "block_out_channels": [224, 448, 672, 896],
    "layers_per_block": 2,
    "downsample_padding": 1,
    "attention_head_dim": 8,
    "norm_num_groups": 32,
    "norm_eps": 1e-5,
    "dropout": 0.0,
    "num_train_timesteps": None,
}
_FIXED = {
    "_class_name": "UNet2DModel",
    "center_input_sample": False,
    "time_embedding_type": "positional",
    "time_embedding_dim": None,
    "mid_block_type": "UNetMidBlock2D",
    "mid_block_scale_factor": 1,
    "downsample_type": "conv",
    "upsample_type": "conv",
    "act_fn": "silu",
    "attn_norm_num_groups": None,
    "resnet_time_scale_shift": "default",
    "add_attention": True,
    "class_embed_type": None,
    "num_class_embeds": None,
}
# diffusers' EMAModel saves its own settings among the network's.
_EMA = {
    "decay",
    "inv_gamma",
    "min_decay",
    "optimization_step",
    "power",
    "update_after_step",
    "use_ema_warmup",
}
_MIRRORS = {"DownBlock2D": "UpBlock2D", "AttnDownBlock2D": "AttnUpBlock2D"}

_LAYERS = {
    "": "",
    "norm_in": ".norm1",
    "conv_in": ".conv1",
    "time": ".time_emb_proj",
    "norm_out": ".norm2",
    "conv_out": ".conv2",
    "skip": ".conv_shortcut",
    "norm": ".group_norm",
    "qkv": ".qkv",
    "out": ".to_out.0",
}
# Files from before diffusers 0.15, such as Google's, use these names for attention layers.
_LEGACY = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}


def read_diffusers(name: str) -> NetworkFlow:
    """Reads a folder or a hub model, and checks its options before downloading its weights."""
    folder = model_folder(name, "model_index.json", *_UNET, *_SCHEDULER)
    _check_pipeline(folder / "model_index.json")
    options = _FREE | read_options(find_file(folder, *_UNET))
    net = _architecture(options)
    prediction, alpha_bars = _schedule(read_options(find_file(folder, *_SCHEDULER)))
    tensors = read_checkpoint(find_weights(name, *_WEIGHTS))
    channels, size = options["in_channels"], options["sample_size"]
    weights = fill_unet(net, channels, _join_qkv(tensors, net), _blocks(net), _LAYERS)
    if not options["flip_sin_to_cos"]:
        time_in = weights["params"]["time_in"]
        time_in["kernel"] = np.roll(time_in["kernel"], net.width // 2, axis=0)
    shape = (*(size if isinstance(size, list) else [size, size]), channels)
    return NetworkFlow("diffusion", net, weights, shape, prediction, alpha_bars)


def _check_pipeline(index: Path) -> None:
    parts = read_options(index) if index.exists() else {}
    for part, value in parts.items():
        if part not in ("unet", "scheduler") and isinstance(value, list) and any(value):
            raise UserError(f"a pipeline with a {part} is not supported, only a UNet on pixels.")


def _architecture(options: dict[str, Any]) -> UNet:
    require_options(options, _FIXED)
    for name in options.keys() - _FREE.keys() - _FIXED.keys() - _EMA:
        if not name.startswith("_"):
            raise UserError(f"the option {name} is not supported.")
    down, channels = options["down_block_types"], options["block_out_channels"]
    if not set(down) <= set(_MIRRORS):
        raise UserError(f"down_block_types={down} is not supported, only {list(_MIRRORS)}.")
    mirrored = [_MIRRORS[block] for block in reversed(down)]
    require_options(options, {"up_block_types": mirrored, "out_channels": options["in_channels"]})
    if options["downsample_padding"] not in (0, 1) or not options["norm_num_groups"]:
        require_options(options, {"downsample_padding": 1, "norm_num_groups": 32})
    frequencies = channels[0] // 2
    return UNet(
        width=channels[0],
        depth=options["layers_per_block"],
        multipliers=tuple(count / channels[0] for count in channels),
        attention_levels=tuple(n for n, block in enumerate(down) if block.startswith("Attn")),
        head_channels=options["attention_head_dim"] or 0,
        heads=0 if options["attention_head_dim"] else 1,
        groups=options["norm_num_groups"],
        norm_epsilon=options["norm_eps"],
        slowest_frequency=1e-4 ** (frequencies / (frequencies - options["freq_shift"])),
        downsample_padding=options["downsample_padding"],
    )


def _cosine_betas(start: float, end: float, count: int) -> Float[np.ndarray, " count"]:
    alpha_bars = np.cos((np.linspace(0, 1, count + 1) + 0.008) / 1.008 * np.pi / 2) ** 2
    return np.minimum(1 - alpha_bars[1:] / alpha_bars[:-1], 0.999)


_BETAS: dict[str, Callable[[float, float, int], Float[np.ndarray, " count"]]] = {
    "linear": np.linspace,
    "scaled_linear": lambda start, end, count: np.linspace(start**0.5, end**0.5, count) ** 2,
    "sigmoid": lambda start, end, count: start + (end - start) * expit(np.linspace(-6, 6, count)),
    "squaredcos_cap_v2": _cosine_betas,
}


def _schedule(options: dict[str, Any]) -> tuple[str, Float[np.ndarray, " timesteps"]]:
    """Returns what the network predicts, and the cumulative product of 1 - β at each timestep."""
    if "beta_schedule" not in options:
        raise UserError(f"{options.get('_class_name')} is not supported: it has no beta_schedule.")
    require_options(
        options, {"predict_epsilon": True, "use_flow_sigmas": False, "timestep_type": "discrete"}
    )
    options = {"prediction_type": "epsilon"} | options
    for name, table in [("prediction_type", [*PREDICTIONS]), ("beta_schedule", [*_BETAS])]:
        if options[name] not in table:
            raise UserError(f"{name}={options[name]!r} is not supported, only {table}.")
    betas = options.get("trained_betas") or _BETAS[options["beta_schedule"]](
        options.get("beta_start", 1e-4),
        options.get("beta_end", 0.02),
        options.get("num_train_timesteps", 1000),
    )
    signal = np.sqrt(np.cumprod(1 - np.asarray(betas)))
    if options.get("rescale_betas_zero_snr"):
        signal = (signal - signal[-1]) * signal[0] / (signal[0] - signal[-1])
    return options["prediction_type"], signal**2


def _join_qkv(tensors: Tensors, net: UNet) -> Tensors:
    """Joins query, key and value into one tensor, head by head, as `AttentionBlock` expects."""
    for legacy, current in _LEGACY.items():
        tensors = {name.replace(legacy, current): tensor for name, tensor in tensors.items()}
    for query in [name for name in tensors if ".to_q." in name]:
        names = [query.replace(".to_q.", f".to_{part}.") for part in "qkv"]
        parts = [tensors.pop(name) for name in names if name in tensors]
        heads = net.heads or len(parts[0]) // net.head_channels
        joined = rearrange(parts, "part (head size) ... -> (head part size) ...", head=heads)
        tensors[query.replace(".to_q.", ".qkv.")] = joined
    return tensors


def _blocks(net: UNet) -> dict[str, str]:
    """Returns diffusers' name for each block of `net`."""
    names = {
        "time_in": "time_embedding.linear_1",
        "time_out": "time_embedding.linear_2",
        "conv_in": "conv_in",
        "middle_0": "mid_block.resnets.0",
        "middle_0_attention": "mid_block.attentions.0",
        "middle_1": "mid_block.resnets.1",
        "norm_out": "conv_norm_out",
        "conv_out": "conv_out",
    }
    levels = len(net.multipliers)
    for level, index in itertools.product(range(levels), range(net.depth + 1)):
        for way, number in [("down", level), ("up", levels - 1 - level)]:
            ours, theirs = f"{way}_{level}_{index}", f"{way}_blocks.{number}"
            names[ours] = f"{theirs}.resnets.{index}"
            names[f"{ours}_attention"] = f"{theirs}.attentions.{index}"
            names[f"{way}sample_{level}"] = f"{theirs}.{way}samplers.0.conv"
    return names
