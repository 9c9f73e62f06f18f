"""What needs no PyTorch. Parity with the real packages is in tests/peers."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import mmjax
from mmjax import UserError
from mmjax.fields import field_arguments
from mmjax.nets.unet import UNet
from mmjax.pretrained.hub import find_weights
from mmjax.pretrained.network import NetworkFlow
from mmjax.pretrained.torchcfm import _state_dict


@pytest.mark.parametrize(
    ("file", "option", "value"),
    [
        ("config", "_class_name", "UNet2DConditionModel"),
        ("config", "act_fn", "gelu"),
        ("config", "num_class_embeds", 10),
        ("config", "resnet_time_scale_shift", "scale_shift"),
        ("config", "down_block_types", ["SkipDownBlock2D"]),
        ("config", "up_block_types", ["UpBlock2D"] * 4),
        ("config", "out_channels", 6),
        ("config", "downsample_padding", 2),
        ("config", "an_option_of_a_later_version", 1),
        ("scheduler_config", "prediction_type", "flow_prediction"),
        ("scheduler_config", "beta_schedule", "laplace"),
        ("scheduler_config", "use_flow_sigmas", True),
        ("model_index", "vqvae", ["diffusers", "VQModel"]),
    ],
)
def test_an_unsupported_diffusers_option_is_named(tmp_path, file, option, value):
    files = {"config": {}, "scheduler_config": {"beta_schedule": "linear"}, "model_index": {}}
    files[file][option] = value
    for name, options in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(options))
    with pytest.raises(UserError, match=f"{option}.* is not supported"):
        mmjax.load_flow(tmp_path)


def test_what_a_diffusers_folder_lacks_is_named(tmp_path):
    for name, content, message in [
        ("README.md", "", "no unet/config.json or config.json"),
        ("config.json", "{", "config.json is damaged"),
        ("config.json", "\ufeff{}", "scheduler_config.json"),
        ("scheduler_config.json", '{"beta_schedule": "linear"}', "no .*safetensors"),
        ("diffusion_pytorch_model.safetensors", "version https://git-lfs", "is damaged"),
    ]:
        (tmp_path / name).write_text(content, "utf-8")
        with pytest.raises(UserError, match=message):
            mmjax.load_flow(tmp_path)
    save_file({"conv_in.weight": np.zeros(3)}, tmp_path / name)
    with pytest.raises(UserError, match="lacks the tensor"):
        mmjax.load_flow(tmp_path)
    with pytest.raises(UserError, match="for a torchcfm checkpoint"):
        mmjax.load_flow(tmp_path, ema=False)


@pytest.mark.parametrize("best", range(4))
def test_only_the_best_weights_are_downloaded(tmp_path, monkeypatch, best):
    def fetch(name, allow_patterns):
        for file in set(allow_patterns) & set(files):
            (tmp_path / file).touch()
        return tmp_path

    files = ["a.safetensors", "a.bin", "a.fp16.safetensors", "a.fp16.bin"][best:]
    monkeypatch.setattr("huggingface_hub.snapshot_download", fetch)
    assert [find_weights("someone/model", "a")] == [*tmp_path.iterdir()] == [tmp_path / files[0]]


@pytest.mark.parametrize(
    ("plain", "averaged"),
    [
        ("model", "ema"),
        ("net_model.module", "ema_model.module"),
        ("state_dict.schema", "state_dict.model_ema"),
        ("ema.online_model", "ema.ema_model"),
    ],
)
def test_ema_weights_are_found_under_their_usual_keys(plain, averaged):
    tensors = {f"{key}.time_embed.0.weight": key for key in (plain, averaged)}
    assert _state_dict(tensors, ema=True) == {"time_embed.0.weight": averaged}
    assert _state_dict(tensors, ema=False) == {"time_embed.0.weight": plain}


def test_tensors_of_another_model_are_refused(tmp_path):
    save_file({"fc.weight": np.zeros(3)}, tmp_path / "a.safetensors")
    with pytest.raises(UserError, match="not a torchcfm UNet"):
        mmjax.load_flow(tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("name", "width", "message"),
    [
        ("otcfm_cifar10_weights_step_20000.pt", 128, "how many attention heads"),
        ("otcfm_cifar10_weights_step_400000.pt", 64, "how many attention heads"),
        # Past the heads, to the first tensor that this outline lacks.
        ("otcfm_cifar10_weights_step_400000.pt", 128, "lacks the tensor"),
    ],
)
def test_only_a_released_file_has_known_heads(tmp_path, monkeypatch, name, width, message):
    shapes = {"time_embed.0": (1, width), "input_blocks.0.0": (width, 3)}
    for level, multiplier in enumerate((1, 2, 2, 2)):
        for block in (3 * level + 1, 3 * level + 2):
            shapes[f"input_blocks.{block}.0.in_layers.2"] = (width * multiplier,)
    shapes |= {f"input_blocks.{block}": (1,) for block in ("3.0.op", "6.0.op", "9.0.op", "4.1.qkv")}
    tensors = {f"ema_model.{layer}.weight": np.zeros(shape) for layer, shape in shapes.items()}
    monkeypatch.setattr("mmjax.pretrained.torchcfm.read_checkpoint", lambda path: tensors)
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=message):
        mmjax.load_flow(tmp_path / name)


def test_an_imported_diffusion_model_is_stored_whole(tmp_path):
    net = UNet(8, 1, (1, 1.5), (), groups=2, heads=1, norm_epsilon=0.1, downsample_padding=0)
    random = np.random.default_rng(0)
    shapes = jax.eval_shape(net.init, jax.random.key(0), *field_arguments((4, 4, 1)))
    # Transposed, as converted kernels are.
    weights = jax.tree.map(lambda w: random.standard_normal(w.shape[::-1], np.float32).T, shapes)
    flow = NetworkFlow("diffusion", net, weights, (None, 4, 1), "sample", np.linspace(0.9, 0.1, 9))
    flow.save(tmp_path / "flow")
    loaded = NetworkFlow.load(tmp_path / "flow")
    assert (loaded.net, loaded.shape, loaded.identity()) == (net, flow.shape, flow.identity())
    for ours, theirs in zip(*(jax.tree.leaves(f.velocity()) for f in (loaded, flow)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_any_failure_of_the_hub_is_one_message(monkeypatch):
    def cut(*arguments, **options):
        raise RuntimeError("peer closed connection")

    monkeypatch.setattr("huggingface_hub.snapshot_download", cut)
    with pytest.raises(UserError, match="hub gave RuntimeError"):
        mmjax.load_flow("someone/model")
