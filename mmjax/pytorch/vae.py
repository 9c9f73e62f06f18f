"""A pipeline's autoencoder, between images and the latents that its network takes."""

from collections.abc import Callable
from typing import Any

import torch

from mmjax.errors import UserError
from mmjax.fields import Batch, BatchLike, as_state
from mmjax.pytorch.callback import call_torch
from mmjax.pytorch.compiled import Compiled
from mmjax.pytorch.model import evaluating

# An autoencoder's activations are far larger than its network's, so a batch goes through in parts.
_PIXELS_AT_ONCE = 2**20


def downscaling(vae: Any) -> int:
    """Returns the pixels that one latent spans, along each side."""
    return 2 ** (len(vae.config.block_out_channels) - 1)


class Autoencoder:
    """Images are from -1 to 1. An image's latent is its posterior's mode, so it is not random."""

    def __init__(self, vae: Any, shape: tuple[int, ...], device: torch.device) -> None:
        if not hasattr(vae.config, "block_out_channels"):
            raise UserError(f"The autoencoder {type(vae).__name__} is not supported.")
        config, factor = vae.config, downscaling(vae)
        self._vae, self._device, self._latent = vae, device, shape
        self._image = (config.out_channels, factor * shape[1], factor * shape[2])
        mean, std = config.get("latents_mean"), config.get("latents_std")
        if mean is None or std is None:
            mean, std = config.get("shift_factor") or 0.0, 1.0
        self._mean = torch.tensor(mean).reshape(-1, 1, 1)
        self._scale = torch.tensor(std).reshape(-1, 1, 1) / config.scaling_factor

    def codec(self) -> dict[str, Any]:
        """Returns `Flow`'s arguments `encode` and `decode`."""
        return {
            "encode": Compiled.of(self._traced_encode),
            "decode": Compiled.of(self._traced_decode),
        }

    def _traced_encode(self, images: BatchLike) -> Batch:
        images = _checked(images, self._image)
        return call_torch(lambda _, x: self._in_parts(self._encode, x), self._latent, (), images)

    def _traced_decode(self, latents: BatchLike) -> Batch:
        latents = _checked(latents, self._latent)
        return call_torch(lambda _, x: self._in_parts(self._decode, x), self._image, (), latents)

    def _in_parts(self, function: Callable, x: torch.Tensor) -> torch.Tensor:
        vae, rows = self._vae, max(1, _PIXELS_AT_ONCE // (self._image[1] * self._image[2]))
        # Some autoencoders overflow in float16, and say so.
        widen = vae.dtype == torch.float16 and vae.config.get("force_upcast")
        try:
            if widen:
                _cast(vae, torch.float32)
            with evaluating([vae]):
                return torch.cat([function(part.to(self._device)) for part in x.split(rows)])
        finally:
            if widen:
                _cast(vae, torch.float16)

    def _encode(self, images: torch.Tensor) -> torch.Tensor:
        out = self._vae.encode(images.to(self._vae.dtype, copy=True))
        latents = out.latent_dist.mode() if hasattr(out, "latent_dist") else out.latents
        return (latents.to(images) - self._mean.to(images)) / self._scale.to(images)

    def _decode(self, x: torch.Tensor) -> torch.Tensor:
        latents = x * self._scale.to(x) + self._mean.to(x)
        return self._vae.decode(latents.to(self._vae.dtype)).sample


def _checked(x: BatchLike, shape: tuple[int, ...]) -> Batch:
    x = as_state(x)
    if x.shape[1:] != shape:
        raise UserError(
            f"This pipeline's autoencoder takes a batch of shape {shape}, channels first, not "
            f"{x.shape}. For another size, give from_diffusers height= and width=."
        )
    return x


def _cast(module: torch.nn.Module, dtype: torch.dtype) -> None:
    # Weights that are made in inference mode could never be trained again.
    with torch.inference_mode(False):
        torch.nn.Module.to(module, dtype)
