import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download


def randomised(model):
    """Disturbs every weight, since fresh ones hide errors behind their zeros and ones."""
    for weight in model.parameters():
        weight.add_(0.03 * torch.randn_like(weight))
    return model.eval()


def nchw(images):
    return torch.from_numpy(np.array(images)).permute(0, 3, 1, 2)


def nhwc(tensor):
    return tensor.permute(0, 2, 3, 1).numpy()


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def on_the_hub(name):
    try:
        snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])
    except OSError as error:
        pytest.skip(f"The hub doesn't give {name}: {error}")
    return name
