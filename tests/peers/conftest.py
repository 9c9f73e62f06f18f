"""Parity with PyTorch peers. They are not part of the usual tests; to run them:

pip install -e '.[test,torch,peers]' && pip install --no-deps torchcfm torch-fidelity
pytest tests/peers
"""

import importlib.util
import sys

import pytest
import torch

# Only these packages' networks are used. Their __init__ files import much that isn't installed.
for package in ("torchcfm", "torch_fidelity"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))

# Parity needs full precision, which convolutions on a GPU don't have by default.
torch.backends.cudnn.allow_tf32 = False


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
