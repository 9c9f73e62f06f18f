"""The reader of PyTorch's files, on files that PyTorch writes."""

import argparse
import collections
import enum
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from mmjax import UserError
from mmjax.pretrained.torch_files import read_torch_file


class Colour(enum.Enum):
    RED = 1


class Settings(dict):
    pass


@pytest.fixture(params=[True, False], ids=["zip", "legacy"])
def save(request):
    return partial(torch.save, _use_new_zipfile_serialization=request.param)


def assert_reads(path, expected):
    tensors = read_torch_file(path)
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(tensors[name], tensor.detach().float().numpy(), strict=True)


@pytest.mark.parametrize("protocol", [2, 5])
def test_every_layout_and_precision_is_read(tmp_path, save, protocol):
    base, marked, tagged = torch.randn(4, 5, 6), torch.nn.Parameter(torch.randn(2)), torch.randn(2)
    marked.note = tagged.note = "an attribute"
    tensors = {
        "whole": base,
        "permuted": base.permute(2, 0, 1),
        "sliced": base[1:, ::2, 3],
        "last": base[-1, -1, -1],
        "expanded": base[0, 0].expand(3, 6),
        "empty": torch.zeros(0, 3),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "half": base.half().mT,
        "bfloat16": base.bfloat16()[2],
        "double": base.double(),
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "marked": marked,
        "tagged": tagged,
    }
    kinds = (
        torch.int64,
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
        torch.bool,
        torch.cfloat,
    )
    others = {str(kind): base.to(kind) for kind in kinds}
    save(collections.OrderedDict(others | tensors), tmp_path / "a.pt", pickle_protocol=protocol)
    assert_reads(tmp_path / "a.pt", tensors)


@pytest.mark.parametrize("protocol", [2, 5])
def test_whatever_else_a_training_script_saves_is_passed_over(tmp_path, save, protocol):
    model = torch.nn.BatchNorm1d(3)
    optimiser = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.ones(3)
    optimiser.step()
    content = {
        "args": argparse.Namespace(lr=0.1, out=Path("runs"), dtype=torch.half, colour=Colour.RED),
        "model": model.state_dict(),
        "ema": Settings(weight=model.weight),
        "optimiser": optimiser.state_dict(),
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimiser, abs),
        "random": [np.random.get_state(), np.random.default_rng(), torch.get_rng_state()],
        "history": collections.deque([np.float64(1), b"bytes", {Colour.RED: {1, 2}}]),
        "counts": collections.defaultdict(list, a=[1]),
    }
    save(content, tmp_path / "a.pt", pickle_protocol=protocol)
    names = ("weight", "bias", "running_mean", "running_var")
    expected = {f"model.{name}": getattr(model, name) for name in names}
    assert_reads(tmp_path / "a.pt", expected | {"ema.weight": model.weight})


def test_a_whole_model_and_a_cut_file_are_refused(tmp_path, save):
    path, model = tmp_path / "a.pt", torch.nn.Linear(30, 30)
    save(model, path)
    with pytest.raises(UserError, match="no state dict"):
        read_torch_file(path)
    save(model.state_dict(), path)
    whole = path.read_bytes()
    for size in (0, 10, 300, len(whole) // 2, len(whole) - 4):
        path.write_bytes(whole[:size])
        with pytest.raises(UserError, match=r"a\.pt is damaged"):
            read_torch_file(path)
