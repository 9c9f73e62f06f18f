"""How each family of diffusers pipelines embeds a prompt and calls its network."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmjax.export.table import pack, unpack

# The pipeline's keywords, with `height`, `width` and `device` worked out.
Options = SimpleNamespace
# What a network is conditioned on, each with a row for each prompt or sample.
type Embeddings = tuple[Tensor, ...]


class Family(NamedTuple):
    """One kind of pipeline.

    Attributes:
        network: The name of the pipeline's attribute that holds its network.
        vae: The name of its autoencoder, or None if the network works on pixels.
        call: `call(network, options, timesteps, x, *embeddings)` is the network's output.
        embed: `embed(pipe, options, prompt)` is one row of embeddings, for one prompt. It gets
            None for the absent negative prompt. None if the pipeline takes no prompts.
        guidance: The keyword with the scale of classifier-free guidance.
        patch: The side of the squares that the pipeline itself packs into tokens, or 0.
    """

    network: str
    vae: str | None
    call: Callable[..., Tensor]
    embed: Callable[[Any, Options, str | None], Embeddings] | None = None
    guidance: str = "guidance_scale"
    patch: int = 0


def _call_unet(unet: Any, options: Options, timesteps: Tensor, x: Tensor, *text: Tensor) -> Tensor:
    return unet(x, timesteps, *text).sample


def _call_dit(dit: Any, options: Options, timesteps: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    return dit(x, timestep=timesteps, class_labels=labels).sample


def _embed_ldm(pipe: Any, options: Options, prompt: str | None) -> Embeddings:
    padding = {"padding": "max_length", "max_length": 77, "truncation": True}
    tokens = pipe.tokenizer([prompt or ""], return_tensors="pt", **padding).input_ids
    return (pipe.bert(tokens.to(options.device))[0],)


def _encode(pipe: Any, options: Options, prompt: str | None, **more: Any) -> Embeddings:
    """Returns the tensors that the pipeline's `encode_prompt` makes."""
    for name in ("clip_skip", "max_sequence_length"):
        if hasattr(options, name):
            more[name] = getattr(options, name)
    made = pipe.encode_prompt(prompt or "", device=options.device, num_images_per_prompt=1, **more)
    return tuple(part for part in made if part is not None)


def _embed_sd(pipe: Any, options: Options, prompt: str | None) -> Embeddings:
    return _encode(pipe, options, prompt, do_classifier_free_guidance=False)


def _embed_sdxl(pipe: Any, options: Options, prompt: str | None) -> Embeddings:
    parts = _embed_sd(pipe, options, prompt)
    zeros = prompt is None and pipe.config.force_zeros_for_empty_prompt
    return tuple(map(torch.zeros_like, parts)) if zeros else parts


def _call_sdxl(
    unet: Any, options: Options, timesteps: Tensor, x: Tensor, text: Tensor, pooled: Tensor
) -> Tensor:
    # The original size, the corner of the crop, and the target size.
    sizes = x.new_tensor([options.height, options.width, 0, 0, options.height, options.width])
    added = {"text_embeds": pooled, "time_ids": sizes.expand(len(x), -1)}
    return unet(x, timesteps, text, added_cond_kwargs=added).sample


def _embed_sd3(pipe: Any, options: Options, prompt: str | None) -> Embeddings:
    others = {"prompt_2": None, "prompt_3": None}
    return _encode(pipe, options, prompt, do_classifier_free_guidance=False, **others)


def _call_sd3(
    network: Any, options: Options, timesteps: Tensor, x: Tensor, text: Tensor, pooled: Tensor
) -> Tensor:
    prompts = {"encoder_hidden_states": text, "pooled_projections": pooled}
    return network(x, timestep=timesteps, **prompts).sample


def _embed_flux(pipe: Any, options: Options, prompt: str | None) -> Embeddings:
    return _encode(pipe, options, prompt, prompt_2=None)[:2]


def _call_flux(
    network: Any, options: Options, timesteps: Tensor, x: Tensor, text: Tensor, pooled: Tensor
) -> Tensor:
    positions = torch.cartesian_prod(*map(torch.arange, (1, x.shape[2] // 2, x.shape[3] // 2)))
    # Flux's guidance is distilled into the network, which takes the scale as an input.
    scale = torch.full_like(timesteps, options.guidance_scale)
    tokens = network(
        pack(x, 2),
        encoder_hidden_states=text,
        pooled_projections=pooled,
        timestep=timesteps.to(x.dtype) / 1000,
        img_ids=positions.to(x),
        txt_ids=x.new_zeros(text.shape[1], 3),
        guidance=scale if network.config.guidance_embeds else None,
    ).sample
    return unpack(tokens, 2, x.shape[1:])


FAMILIES = {
    "DDPMPipeline": Family("unet", None, _call_unet),
    "DDIMPipeline": Family("unet", None, _call_unet),
    "LDMPipeline": Family("unet", "vqvae", _call_unet),
    "LDMTextToImagePipeline": Family("unet", "vqvae", _call_unet, _embed_ldm),
    "DiTPipeline": Family("transformer", "vae", _call_dit),
    "StableDiffusionPipeline": Family("unet", "vae", _call_unet, _embed_sd),
    "StableDiffusionXLPipeline": Family("unet", "vae", _call_sdxl, _embed_sdxl),
    "StableDiffusion3Pipeline": Family("transformer", "vae", _call_sd3, _embed_sd3),
    "FluxPipeline": Family("transformer", "vae", _call_flux, _embed_flux, "true_cfg_scale", 2),
}
