"""A pipeline of each family, with random weights and nothing to download."""

import copy
from functools import cache

import diffusers
import tokenizers
import torch
import transformers
from diffusers.pipelines.latent_diffusion.pipeline_latent_diffusion import (
    LDMBertConfig,
    LDMBertModel,
)

DEVICE = torch.accelerator.current_accelerator(True) or "cpu"
WORDS = ["[PAD]", "[UNK]", "a", "fox", "harbour", "blurry"]
BLOCKS = {"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4}
# A random network's noise doesn't cancel, so a schedule that ends in less keeps images in range.
BETAS = {"beta_end": 0.003}


def tokenizer():
    model = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    model.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="[PAD]", unk_token="[UNK]", model_max_length=6
    )


def clip(kind=transformers.CLIPTextModelWithProjection):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "projection_dim": 8, "vocab_size": 8}
    tokens = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 0}
    config = transformers.CLIPTextConfig(
        num_hidden_layers=3, num_attention_heads=2, **sizes, **tokens
    )
    return kind(config)


def t5():
    sizes = {"vocab_size": 8, "d_model": 16, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(**sizes))


def vae(kind=diffusers.AutoencoderKL, levels=2, **options):
    return kind(
        down_block_types=("DownEncoderBlock2D",) * levels,
        up_block_types=("UpDecoderBlock2D",) * levels,
        **BLOCKS | {"block_out_channels": (8,) * levels, "latent_channels": 4} | options,
    )


def unet(channels=3, **options):
    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    sizes = {"sample_size": 8, "in_channels": channels, "out_channels": channels}
    return diffusers.UNet2DModel(**BLOCKS | blocks | sizes | options)


def text_unet(width=8, **options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=width,
        attention_head_dim=2,
        **BLOCKS | options,
    )


def ddim(**options):
    return diffusers.DDIMScheduler(clip_sample=False, **BETAS | options)


def ddpm():
    return diffusers.DDPMPipeline(unet(), ddim())


def ldm():
    return diffusers.LDMPipeline(vae(diffusers.VQModel), unet(4), ddim(prediction_type="sample"))


def ldm_text():
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "head_dim": 4, "encoder_attention_heads": 2}
    bert = LDMBertModel(LDMBertConfig(vocab_size=8, encoder_layers=1, **sizes))
    return diffusers.LDMTextToImagePipeline(vae(levels=4), bert, tokenizer(), text_unet(), ddim())


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1, "sample_size": 8}
    network = diffusers.DiTTransformer2DModel(out_channels=8, **sizes)
    return diffusers.DiTPipeline(network, vae(), diffusers.DPMSolverMultistepScheduler(**BETAS))


def sd():
    scheduler = diffusers.UniPCMultistepScheduler(
        beta_schedule="scaled_linear", prediction_type="v_prediction", steps_offset=1
    )
    parts = vae(), clip(transformers.CLIPTextModel), tokenizer(), text_unet(), scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def sdxl():
    network = text_unet(
        16,
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    encoders = clip(transformers.CLIPTextModel), clip(), tokenizer(), tokenizer()
    autoencoder = vae(latents_mean=[0.1, 0, -0.2, 0.3], latents_std=[1, 2, 0.5, 1.0])
    scheduler = diffusers.EDMEulerScheduler()
    return diffusers.StableDiffusionXLPipeline(
        autoencoder, *encoders, network, scheduler, add_watermarker=False
    )


def sd3():
    network = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=4,
        num_attention_heads=2,
        joint_attention_dim=16,
        caption_projection_dim=8,
        pooled_projection_dim=16,
        pos_embed_max_size=8,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    encoders = clip(), tokenizer(), clip(), tokenizer(), t5(), tokenizer()
    autoencoder = vae(shift_factor=0.1, scaling_factor=1.5)
    return diffusers.StableDiffusion3Pipeline(network, scheduler, autoencoder, *encoders)


def flux():
    network = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=8,
        guidance_embeds=True,
        axes_dims_rope=(2, 2, 4),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    encoders = clip(transformers.CLIPTextModel), tokenizer(), t5(), tokenizer()
    autoencoder = vae(shift_factor=0.1, scaling_factor=0.4)
    return diffusers.FluxPipeline(scheduler, autoencoder, *encoders, network)


@cache
def _built(build):
    torch.manual_seed(0)
    pipe = build()
    for part in pipe.components.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    return pipe.to(DEVICE)


def tiny(build):
    """A pipeline whose scheduler may be replaced. Its networks are shared: don't change them."""
    pipe = copy.copy(_built(build))
    pipe.set_progress_bar_config(disable=True)
    return pipe
