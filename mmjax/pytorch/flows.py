"""The two ways in: a PyTorch module, and a diffusers pipeline."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from mmjax.errors import UserError
from mmjax.extras import require_extra
from mmjax.flows.flow import Flow

# JAX reads this when it first uses a GPU, and would otherwise reserve three quarters of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def from_torch(
    module: Callable[..., Any],
    *,
    shape: Sequence[int] | None = None,
    flops: float | None = None,
    device: Any = None,
    dtype: Any = None,
) -> Flow:
    """Returns a PyTorch module or function as a flow, which serves wherever no gradient is needed.

    The model runs in inference mode and eval mode, and is left as it was. It is called once on
    zeros for each new shape, to check it and to count its FLOPs.

    Args:
        module: `module(t, x)` or `module(t, x, cond)`, the velocity from noise at t = 0 to data at
            t = 1. `t` is a scalar tensor, `x` is [batch, *shape] in the model's own layout, and
            `cond` is a batched pytree of tensors.
        shape: The shape of one `x`, for work that has no data to read it from.
        flops: The FLOPs of one call for one sample. By default they are counted in PyTorch.
        device: Where the model takes its inputs. By default, where its weights are.
        dtype: The floating-point dtype of its inputs. By default, that of its weights.

    Returns:
        A `Flow` that takes and returns JAX arrays.

    Example:
        >>> flow = mmjax.from_torch(lambda t, x: unet(x, t.expand(len(x))))  # doctest: +SKIP
        >>> mmjax.sample(flow, x0, steps=4, solver="unipc").shape  # doctest: +SKIP
        (64, 3, 32, 32)
    """
    require_extra("torch", "from_torch")
    from mmjax.pytorch.model import TorchModel, modules_in

    if hasattr(module, "scheduler") and hasattr(module, "components"):
        raise UserError("This is a diffusers pipeline. Pass it to from_diffusers.")
    if not callable(module):
        raise UserError(f"from_torch takes a module or a function of (t, x), not {module!r:.80}.")
    model = TorchModel(module, modules_in(module), flops, device, dtype)
    return Flow(model.field(), flops=flops, shape=None if shape is None else tuple(shape))


def from_diffusers(
    pipe: Any,
    *,
    prompt: str | Sequence[str] | None = None,
    negative_prompt: str | None = None,
    class_labels: int | Sequence[int] | None = None,
    guidance_scale: float | None = None,
    height: int | None = None,
    width: int | None = None,
    flops: float | None = None,
    **options: Any,
) -> Flow:
    """Returns a loaded diffusers pipeline as a flow, with its VAE as the encoder and decoder.

    The keywords mean what they mean in the pipeline's own call, and have its defaults. Images are
    [batch, channels, height, width], from -1 to 1.

    Args:
        pipe: A pipeline for DDPM, DDIM, latent diffusion, DiT, Stable Diffusion, SDXL, SD3 or Flux.
        prompt: One prompt or several, which are embedded now. A sample's `cond` is the index of
            its prompt. Without `cond`, samples take the prompts in turn.
        negative_prompt: What guidance moves away from, for all the prompts.
        class_labels: For DiT, the classes that samples take in turn without `cond`. By default all.
        guidance_scale: The scale of classifier-free guidance, which doubles the NFE.
        height: The images' height in pixels.
        width: The images' width in pixels.
        flops: The FLOPs of one network evaluation for one sample. By default they are counted.
        **options: `clip_skip`, `max_sequence_length` or `true_cfg_scale`, if the pipeline has it.

    Returns:
        A `Flow`, whose `shape` is that of one latent, and whose samplers can be exported.

    Example:
        >>> flow = mmjax.from_diffusers(pipe, prompt=["a fox", "a harbour"])  # doctest: +SKIP
        >>> x0 = jax.random.normal(key, (2, *flow.shape))  # doctest: +SKIP
        >>> mmjax.sample(flow, x0, steps=8, solver="dpmpp_2m").shape  # doctest: +SKIP
        (2, 3, 512, 512)
    """
    require_extra("diffusers", "from_diffusers")
    from mmjax.pytorch.pipeline import pipeline_flow

    options |= {"prompt": prompt, "negative_prompt": negative_prompt, "class_labels": class_labels}
    options |= {"guidance_scale": guidance_scale, "height": height, "width": width}
    given = {name: value for name, value in options.items() if value is not None}
    return pipeline_flow(pipe, given, flops)
