"""diffusers pipelines by name, which run in PyTorch."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmjax.errors import UserError
from mmjax.extras import require_extra
from mmjax.fields import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from mmjax.flows.flow import Flow
from mmjax.pretrained.hub import VARIANTS, model_folder, read_options
from mmjax.pytorch.flows import from_diffusers

_INDEX = "model_index.json"
# These have a UNet on pixels, which mmjax also runs in JAX.
_PORTED = ("DDPMPipeline", "DDIMPipeline")
# diffusers imports any library that a model's index names. The last two are its own modules.
_LIBRARIES = (None, "diffusers", "transformers", "stable_diffusion", "latent_diffusion")


def needs_pytorch(name: str) -> bool:
    """Whether `name` is a pipeline other than those that `read_diffusers` ports to JAX."""
    index = model_folder(name, _INDEX) / _INDEX
    return index.is_file() and read_options(index).get("_class_name", _PORTED[0]) not in _PORTED


def read_pipeline(name: str, dtype: str = "float32", **options: Any) -> Flow:
    """Loads a folder or a hub model onto any accelerator. `options` go to `from_diffusers`."""
    require_extra("diffusers", "A diffusers pipeline")
    import torch

    from mmjax.pytorch.families import FAMILIES

    if not (index := model_folder(name, _INDEX) / _INDEX).is_file():
        raise UserError(f"it has no {_INDEX}, so it is not a diffusers pipeline.")
    parts = read_options(index)
    kind = parts.get("_class_name")
    if not (isinstance(kind, str) and kind in FAMILIES):
        raise UserError(f"{kind!r:.80} is not supported. These are: {', '.join(FAMILIES)}.")
    for part, entry in parts.items():
        if isinstance(entry, list) and entry[0] not in _LIBRARIES:
            raise UserError(f"its {part} needs code from {entry[0]!r:.80}, which is not run.")
    # Given a hub name, diffusers fetches only the files that it needs.
    source = index.parent if Path(name).expanduser().is_dir() else name
    pipe = _load(source, getattr(torch, dtype))
    return from_diffusers(pipe.to(torch.accelerator.current_accelerator(True) or "cpu"), **options)


def _load(source: str | Path, dtype: Any) -> Any:
    """Loads the first variant of the weights that is complete."""
    from diffusers import DiffusionPipeline

    errors = []
    for variant in VARIANTS:
        try:
            return DiffusionPipeline.from_pretrained(source, variant=variant, dtype=dtype)
        except (OSError, ValueError) as error:
            errors.append(error)
    raise UserError(f"diffusers gave {errors[0]!r:.300}.") from errors[0]


def with_channels_last(flow: Flow) -> Flow:
    """Returns a pipeline's flow for the images of a run. Other flows are returned as they are."""
    if not flow.pipeline or getattr(flow.decode, "func", None) is _decode:
        return flow
    # Called whole, the flow gives its one prompt to samples that have no condition. Several prompts
    # or classes are kept, for a run to check against the data's classes.
    conditions = flow.conditions if flow.has_several_conditions else None
    codec: dict[str, Any] = {"encode": partial(_encode, flow), "decode": partial(_decode, flow)}
    return replace(flow, velocity=flow, conditions=conditions, **codec)


def _encode(flow: Flow, images: Any) -> Any:
    return flow.encode(images.transpose(TO_CHANNELS_FIRST))


def _decode(flow: Flow, latents: Any) -> Any:
    return flow.decode(latents).transpose(TO_CHANNELS_LAST)
