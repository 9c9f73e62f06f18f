import argparse
import os
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
from torchcfm.models.unet.unet import UNetModelWrapper

import mmjax
from mmjax import UserError
from mmjax.pretrained import torchcfm
from tests.peers.torch_helpers import nchw, nhwc, noise, randomised

SCRIPT = {"dim": (3, 32, 32), "num_res_blocks": 2, "num_heads": 4, "num_head_channels": 64}
SMALL = {"dim": (1, 28, 28), "num_channels": 32, "num_res_blocks": 1}


def unet(**options):
    return randomised(UNetModelWrapper(**options))


def assert_same(velocity, model, shape):
    x = noise(2, *shape)
    for t in (0.0, 0.7):
        expected = nhwc(model(torch.tensor(t), nchw(x)))
        assert expected.std() > 0.1
        np.testing.assert_allclose(jax.jit(velocity)(t, x), expected, atol=1e-4)


def test_a_released_checkpoint_loads_by_name_without_torch(server, monkeypatch):
    name, model = "otcfm_cifar10_weights_step_400000.pt", unet(**SCRIPT, num_channels=128)
    torch.save({"ema_model": model.state_dict(), "step": 400_000}, server.folder / name)
    monkeypatch.setattr(torchcfm, "RELEASE", server.url)

    def refuse_torch(module, *_):
        if module == "torch":
            raise ModuleNotFoundError(module)

    with monkeypatch.context() as patch:
        # Not None in sys.modules, which other libraries would take for an imported torch.
        patch.delitem(sys.modules, "torch")
        patch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=refuse_torch), *sys.meta_path])
        mmjax.load_flow(name)
        velocity = mmjax.load_flow(name)
    assert len(server.requests) == 1
    assert sum(leaf.size for leaf in jax.tree.leaves(velocity)) == 35_746_307
    assert_same(velocity, model, (32, 32, 3))


@pytest.mark.parametrize("prefix", ["", "module."])
def test_the_scripts_checkpoint_of_another_width_gives_its_ema_by_default(tmp_path, prefix):
    models = {part: unet(**SCRIPT, num_channels=64) for part in ("net_model", "ema_model")}
    optimiser = torch.optim.Adam(models["net_model"].parameters())
    parts = {part: model.state_dict(prefix=prefix) for part, model in models.items()}
    torch.save(parts | {"optim": optimiser.state_dict()}, tmp_path / "a.pt")
    for options, part in [({}, "ema_model"), ({"ema": False}, "net_model")]:
        velocity = mmjax.load_flow(tmp_path / "a.pt", head_channels=64, **options)
        assert_same(velocity, models[part], (32, 32, 3))


@pytest.mark.parametrize(
    ("options", "ours"),
    [
        ({}, {"heads": 1}),
        ({"num_heads": 4, "attention_resolutions": "28,7"}, {"heads": 4}),
        (
            {"num_channels": 64, "channel_mult": (0.5, 1.5), "num_head_channels": 16},
            {"head_channels": 16},
        ),
    ],
)
def test_other_architectures_load_once_their_heads_are_given(tmp_path, options, ours):
    model = unet(**SMALL | options)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    with pytest.raises(UserError, match="how many attention heads"):
        mmjax.load_flow(tmp_path / "a.pt")
    assert_same(mmjax.load_flow(tmp_path / "a.pt", **ours), model, (28, 28, 1))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("use_scale_shift_norm", "use_scale_shift_norm"),
        ("resblock_updown", "resblock_updown"),
        ("learn_sigma", "tensor out.2"),
    ],
)
def test_an_unsupported_option_is_named(tmp_path, option, message):
    torch.save(unet(**SMALL, **{option: True}).state_dict(), tmp_path / "a.pt")
    with pytest.raises(UserError, match=message):
        mmjax.load_flow(tmp_path / "a.pt", heads=1)


def test_a_class_conditional_checkpoint_takes_its_classes(tmp_path):
    model = unet(**SMALL, class_cond=True, num_classes=10)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    velocity, classes = mmjax.load_flow(tmp_path / "a.pt", heads=1), np.array([9, 0])
    assert_same(
        lambda t, x: velocity(t, x, classes),
        lambda t, x: model(t, x, torch.tensor(classes)),
        (28, 28, 1),
    )


def test_neither_heads_nor_the_other_weights_are_guessed(tmp_path):
    weights = unet(dim=(3, 32, 32), num_channels=64, num_res_blocks=2).state_dict()
    for content, message in [
        (weights, "how many"),
        ({"ema_model": weights}, "how many"),
        ({"net_model": weights}, "no ema_model"),
    ]:
        torch.save(content, tmp_path / "a.pt")
        with pytest.raises(UserError, match=message):
            mmjax.load_flow(tmp_path / "a.pt")


def test_a_checkpoint_cannot_run_code_and_a_cut_one_is_named(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"ema_model": MakesFolder()}, tmp_path / "code.pt")
    torch.save(unet(**SMALL).state_dict(), tmp_path / "whole.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "whole.pt").read_bytes()[:99_999])
    (tmp_path / "page.pt").write_text("Go")
    (tmp_path / "empty.pt").touch()
    for name in ("code.pt", "cut.pt", "page.pt", "empty.pt"):
        with pytest.raises(UserError, match=f"{name} (is damaged|holds no state dict)"):
            mmjax.load_flow(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_with_model_ema_and_arguments_loads(tmp_path):
    models = {"model": unet(**SMALL), "ema": unet(**SMALL)}
    content = {key: model.state_dict() for key, model in models.items()}
    torch.save(content | {"args": argparse.Namespace(lr=0.1)}, tmp_path / "a.pt")
    for key, model in models.items():
        velocity = mmjax.load_flow(tmp_path / "a.pt", heads=1, ema=key == "ema")
        assert_same(velocity, model, (28, 28, 1))
