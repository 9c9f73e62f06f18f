"""Checkpoints of torchcfm's UNet."""

import itertools
import logging
import re
from pathlib import Path

from mmjax.errors import UserError
from mmjax.nets.unet import UNet
from mmjax.pretrained.network import NetworkFlow
from mmjax.pretrained.weights import fill_unet, read_checkpoint
from mmjax.storage.cache import download
from mmjax.storage.tensors import Tensors

RELEASE = "https://github.com/atong01/conditional-flow-matching/releases/download/1.0.4"
RELEASED = {
    "otcfm_cifar10_weights_step_400000.pt": "OT-CFM",
    "cfm_cifar10_weights_step_400000.pt": "I-CFM",
    "fm_cifar10_weights_step_400000.pt": "FM",
}

_PARTS = ("net_model.", "ema_model.")
# ema-pytorch keeps the plain network inside its own state, as online_model.
_EMA = re.compile(r"(?!.*online_model)(.*[._])?ema[._]", re.IGNORECASE)
_LAYERS = {
    "": "",
    "norm_in": ".in_layers.0",
    "conv_in": ".in_layers.2",
    "time": ".emb_layers.1",
    "norm_out": ".out_layers.0",
    "conv_out": ".out_layers.3",
    "skip": ".skip_connection",
    "norm": ".norm",
    "qkv": ".qkv",
    "out": ".proj_out",
}

_log = logging.getLogger(__name__)


def read_torchcfm(name: str, *, ema: bool, heads: int, head_channels: int) -> NetworkFlow:
    """Reads the checkpoint at the path `name`, or downloads the released one of that name."""
    path = Path(name).expanduser()
    if not path.exists():
        path = download(f"{RELEASE}/{name}", None, "torchcfm")
    tensors = _state_dict(read_checkpoint(path), ema)
    net, channels = _architecture(tensors), tensors["input_blocks.0.0.weight"].shape[1]
    # torchcfm publishes no checksums, so its files are identified by name and architecture.
    released = path.name in RELEASED and net == UNet() and channels == 3
    if released and not (heads or head_channels):
        head_channels = UNet.head_channels
    net = _with_heads(net, heads, head_channels)
    weights = fill_unet(net, channels, tensors, _blocks(net), _LAYERS)
    side = 32 if "_cifar10_weights_step_" in path.name else None
    return NetworkFlow(RELEASED.get(path.name, "torchcfm"), net, weights, (side, side, channels))


def _state_dict(tensors: Tensors, ema: bool) -> Tensors:
    """Returns the EMA or plain network, or the only one, without wrappers' prefixes."""
    first = "time_embed.0.weight"
    prefixes = [name.removesuffix(first) for name in tensors if name.endswith(first)]
    if not prefixes:
        raise UserError(f"it has no tensor {first}, so it is not a torchcfm UNet.")
    chosen = (
        [prefix for prefix in prefixes if prefix.startswith(_PARTS[ema])]
        or [prefix for prefix in prefixes if bool(_EMA.match(prefix)) == ema]
        or prefixes
    )
    if len(chosen) > 1 or chosen[0].startswith(_PARTS[not ema]):
        raise UserError(
            f"it has no {_PARTS[ema][:-1]}, only {chosen}. Change ema, or save one state_dict()."
        )
    (prefix,) = chosen
    if prefix.removeprefix("module.") and bool(_EMA.match(prefix)) != ema:
        _log.warning("The checkpoint's only state dict is used, which is %s.", prefix[:-1])
    return {n.removeprefix(prefix): t for n, t in tensors.items() if n.startswith(prefix)}


def _architecture(tensors: Tensors) -> UNet:
    """Infers the UNet from its encoder. A level is residual blocks and a strided convolution."""
    width = tensors["time_embed.0.weight"].shape[1]
    levels: list[list[str]] = [[]]
    for block in (f"input_blocks.{n}" for n in itertools.count(1)):
        if f"{block}.0.op.weight" in tensors:
            levels.append([])
        elif f"{block}.0.in_layers.2.weight" in tensors:
            levels[-1].append(block)
        else:
            break
    if not all(levels) or "input_blocks.0.0.weight" not in tensors:
        raise UserError("its input_blocks are incomplete, so it is not a torchcfm UNet.")
    channels = [len(tensors[f"{level[0]}.0.in_layers.2.weight"]) for level in levels]
    time_outputs = len(tensors.get("input_blocks.1.0.emb_layers.1.bias", ()))
    unsupported = {
        "use_scale_shift_norm": time_outputs == 2 * channels[0],
        "resblock_updown": any(re.match(r"output_blocks\.\d+\.[12]\.in_", n) for n in tensors),
    }
    for option in (option for option, used in unsupported.items() if used):
        raise UserError(f"{option}=True is not supported.")
    attending = (n for n, level in enumerate(levels) if f"{level[0]}.1.qkv.weight" in tensors)
    multipliers, classes = tuple(c / width for c in channels), tensors.get("label_emb.weight", ())
    return UNet(width, len(levels[0]), multipliers, tuple(attending), classes=len(classes))


def _with_heads(net: UNet, heads: int, head_channels: int) -> UNet:
    if not (heads or head_channels):
        raise UserError(
            "the tensor middle_block.1.qkv doesn't say how many attention heads it has. Set "
            "head_channels to the model's num_head_channels (64 in torchcfm's CIFAR-10 script) or, "
            "if it had none, heads to its num_heads (1 by default). In a config, they are under "
            "`pretrained`."
        )
    if heads and head_channels:
        raise UserError("give heads or head_channels, not both. torchcfm prefers the second.")
    net = net.clone(heads=heads, head_channels=head_channels or net.head_channels)
    for level in (*net.attention_levels, -1):
        if (channels := round(net.width * net.multipliers[level])) % (heads or net.head_channels):
            raise UserError(f"heads or head_channels must divide attention's {channels} channels.")
    return net


def _blocks(net: UNet) -> dict[str, str]:
    """Returns torchcfm's name for each block of `net`."""
    names = {
        "time_in": "time_embed.0",
        "time_out": "time_embed.2",
        "classes": "label_emb",
        "conv_in": "input_blocks.0.0",
        "middle_0": "middle_block.0",
        "middle_0_attention": "middle_block.1",
        "middle_1": "middle_block.2",
        "norm_out": "out.0",
        "conv_out": "out.2",
    }
    levels, stride = len(net.multipliers), net.depth + 1
    for level, index in itertools.product(range(levels), range(stride)):
        down = f"input_blocks.{1 + level * stride + index}"
        up = f"output_blocks.{(levels - 1 - level) * stride + index}"
        for ours, theirs in [(f"down_{level}_{index}", down), (f"up_{level}_{index}", up)]:
            names |= {ours: f"{theirs}.0", f"{ours}_attention": f"{theirs}.1"}
        if index == net.depth:
            names[f"downsample_{level}"] = f"{down}.0.op"
            names[f"upsample_{level}"] = f"{up}.{1 + (level in net.attention_levels)}.conv"
    return names
