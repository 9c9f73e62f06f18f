"""A diffusers pipeline as a flow: its keywords, conditions, guidance and latent shape."""

import inspect
import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmjax.errors import UserError
from mmjax.fields import NO_CLASS
from mmjax.flows.flow import Flow
from mmjax.pytorch.families import FAMILIES, Embeddings, Family, Options
from mmjax.pytorch.model import TorchModel, evaluating, modules_in
from mmjax.pytorch.schedules import read_scheduler
from mmjax.pytorch.vae import Autoencoder, downscaling

# Those of a pipeline's keywords that a flow follows.
_KEYWORDS = (
    "prompt",
    "negative_prompt",
    "class_labels",
    "guidance_scale",
    "true_cfg_scale",
    "height",
    "width",
    "clip_skip",
    "max_sequence_length",
)


def pipeline_flow(pipe: Any, given: dict[str, Any], flops: float | None) -> Flow:
    family = _family(pipe)
    network, options = getattr(pipe, family.network), _options(pipe, given)
    if network.config.get("time_cond_proj_dim"):
        raise UserError("A UNet with time_cond_proj_dim is distilled, and is not supported.")
    vae = getattr(pipe, family.vae) if family.vae else None
    patch = family.patch or network.config.get("patch_size") or 1
    factor = 1 if vae is None else downscaling(vae)
    shape = _latent_shape(pipe, family, options, factor, patch)
    options.height, options.width = factor * shape[1], factor * shape[2]
    options.device = pipe._execution_device
    conventions = read_scheduler(pipe.scheduler, shape, patch, packs=bool(family.patch))
    scale = _guidance(family, options)
    prompts = _prompts(pipe, options) if family.embed else ()
    embeddings, conditions = _conditions(pipe, family, options, prompts)

    def predict(timestep: Tensor, x: Tensor, *cond: Tensor) -> Tensor:
        rows = _rows(cond, embeddings)
        if scale is not None:
            x, rows = torch.cat([x, x]), torch.cat([torch.full_like(rows, NO_CLASS), rows])
        chosen = (table[rows] for table in embeddings)
        # Further channels are a learned variance, which an ODE doesn't use.
        out = family.call(network, options, timestep.expand(len(x)), x, *chosen)[:, : shape[0]]
        if scale is None:
            return out
        free, conditional = out.chunk(2)
        return free + scale * (conditional - free)

    nfe = 1 if scale is None else 2
    model = TorchModel(predict, [network], flops and nfe * flops, options.device, network.dtype)
    return Flow(
        conventions.adapt(model.field()),
        nfe=nfe,
        flops=flops,
        shape=shape,
        conditions=conditions,
        pipeline=replace(conventions, prompts=prompts),
        **({} if vae is None else Autoencoder(vae, shape, options.device).codec()),
    )


def _family(pipe: Any) -> Family:
    # A subclass counts as its parent only while it has the same sampling loop.
    for kind in type(pipe).__mro__:
        if kind.__name__ in FAMILIES:
            return FAMILIES[kind.__name__]
        if "__call__" in vars(kind):
            break
    raise UserError(
        f"{type(pipe).__name__} is not supported. from_diffusers takes a loaded "
        f"{', '.join(FAMILIES)}. For another model, pass its velocity to from_torch."
    )


def _options(pipe: Any, given: dict[str, Any]) -> Options:
    """Returns the given keywords, with the pipeline's own defaults for the rest."""
    own = inspect.signature(pipe.__call__).parameters
    defaults = {name: own[name].default for name in _KEYWORDS if name in own}
    if unknown := [name for name in given if name not in defaults]:
        raise UserError(
            f"from_diffusers takes no {unknown[0]}= for a {type(pipe).__name__}. "
            f"It takes {', '.join(defaults) or 'none of the keywords'}."
        )
    empty = inspect.Parameter.empty
    return Options(**{k: None if v is empty else v for k, v in defaults.items()} | given)


def _latent_shape(
    pipe: Any, family: Family, options: Options, factor: int, patch: int
) -> tuple[int, ...]:
    config = getattr(pipe, family.network).config
    default = np.broadcast_to(getattr(pipe, "default_sample_size", None) or config.sample_size, 2)
    sides = []
    for name, own in zip(("height", "width"), default, strict=True):
        pixels = getattr(options, name, None)
        pixels = own and factor * own if pixels is None else pixels
        if not isinstance(pixels, int | np.integer) or pixels < 1 or pixels % (factor * patch):
            raise UserError(f"{name} must be a multiple of {factor * patch}, not {pixels!r}.")
        sides.append(int(pixels) // factor)
    return config.in_channels // max(family.patch, 1) ** 2, *sides


def _guidance(family: Family, options: Options) -> float | None:
    """Returns the scale of classifier-free guidance, or None where the pipeline would use none."""
    given = getattr(options, family.guidance, 1)
    if not (isinstance(given, Real) and math.isfinite(given)):
        raise UserError(f"{family.guidance} must be a number, not {given!r}.")
    scale = float(given)
    if family.guidance == "true_cfg_scale" and options.negative_prompt is None:
        return None
    # Latent diffusion, which has no negative prompt, is the only one that guides below 1.
    below = family.embed and not hasattr(options, "negative_prompt")
    return scale if scale > 1 or (below and scale < 1) else None


def _prompts(pipe: Any, options: Options) -> tuple[str, ...]:
    several = np.iterable(options.prompt) and not isinstance(options.prompt, str)
    prompts = tuple(options.prompt) if several else (options.prompt,)
    if not (prompts and all(isinstance(prompt, str) for prompt in prompts)):
        raise UserError(f"A {type(pipe).__name__} needs prompt=, a string or a list of strings.")
    return prompts


def _conditions(
    pipe: Any, family: Family, options: Options, prompts: tuple[str, ...]
) -> tuple[Embeddings, np.ndarray | None]:
    """Returns the tables that `cond` indexes, whose last row is for NO_CLASS, and the default."""
    if hasattr(options, "class_labels"):
        count = pipe.transformer.config.num_embeds_ada_norm
        labels = np.ravel(range(count) if options.class_labels is None else options.class_labels)
        if labels.dtype.kind not in "iu" or not np.isin(labels, range(count)).all():
            raise UserError(
                f"class_labels must be whole numbers from 0 to {count - 1}, not "
                f"{options.class_labels!r:.80}. pipe.get_label_ids finds them by name."
            )
        return (torch.arange(count + 1, device=options.device),), labels.astype(np.int32)
    if family.embed is None:
        return (), None
    negative = getattr(options, "negative_prompt", None)
    if not isinstance(negative, str | None):
        raise UserError("negative_prompt must be one string, which serves for all the prompts.")
    # The pipelines embed a negative prompt with all the layers of their text encoder.
    unskipped = Options(**{k: v for k, v in vars(options).items() if k != "clip_skip"})
    with torch.no_grad(), evaluating(modules_in(pipe)):
        rows = [family.embed(pipe, options, prompt) for prompt in prompts]
        rows.append(family.embed(pipe, unskipped, negative))
    dtype = getattr(pipe, family.network).dtype
    tables = tuple(torch.cat(parts).to(options.device, dtype) for parts in zip(*rows, strict=True))
    return tables, np.arange(len(prompts), dtype=np.int32)


def _rows(cond: tuple[Any, ...], embeddings: Embeddings) -> Any:
    """Returns each sample's row of the embeddings, or None if there are none."""
    if not embeddings:
        if cond:
            raise UserError("This pipeline has no conditions, so it takes no cond=.")
        return None
    rows: Any = cond[0] if cond else None
    count = len(embeddings[0]) - 1
    whole = isinstance(rows, Tensor) and rows.dtype == torch.int64 and rows.ndim == 1
    if not (whole and ((rows >= NO_CLASS) & (rows < count)).all()):
        raise UserError(
            f"cond= must hold a whole number from 0 to {count - 1} for each sample: "
            "its class, or the index of its prompt."
        )
    return rows
