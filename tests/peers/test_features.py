import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch_fidelity import feature_extractor_inceptionv3 as peer
from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x
from transformers import Dinov2Config, Dinov2Model

import mmjax
from mmjax import UserError
from mmjax.data.dataset import Dataset, Subset
from mmjax.data.units import Units
from mmjax.evaluation.natural_images import pretrained_network
from mmjax.experiment.features import load_features
from mmjax.nets.inception import resize_as_tensorflow_1
from mmjax.pretrained import extractors
from tests.peers.torch_helpers import nchw, nhwc, on_the_hub, randomised


def pictures(count, *shape):
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


def features(name, weights, images):
    data = Subset.whole(Dataset(images))
    found = load_features(name, str(weights), data, Units.fit(data, False))
    return next(found.extract([images])), found


@pytest.fixture
def inception(tmp_path, monkeypatch):
    """torch-fidelity's network with random weights, which keep the activations' scale."""
    monkeypatch.setattr(peer, "load_state_dict_from_url", lambda *_, **__: {})
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_: None)
        model = peer.FeatureExtractorInceptionV3("inception", ["2048"])
    for name, tensor in model.state_dict().items():
        if name.endswith("conv.weight"):
            torch.nn.init.kaiming_normal_(tensor)
        elif tensor.is_floating_point():
            tensor.add_(0.1 * torch.randn_like(tensor))
    torch.save(model.state_dict(), tmp_path / "random.pth")
    return model


@pytest.mark.parametrize("shape", [(32, 32, 3), (24, 40, 3), (299, 299, 3), (512, 300, 3)])
def test_the_resize_matches(shape):
    images = pictures(2, *shape)
    expected = interpolate_bilinear_2d_like_tensorflow1x(
        nchw(images).float(), (299, 299), align_corners=False
    )
    np.testing.assert_allclose(resize_as_tensorflow_1(images), nhwc(expected), atol=1e-4)


def test_inception_matches_in_colour_and_grey(inception, tmp_path):
    for images in (pictures(5, 32, 32, 3), pictures(2, 24, 40, 1)):
        (expected,) = inception(nchw(images).expand(-1, 3, -1, -1))
        assert (expected[0] - expected[1]).abs().max() > 0.01 * expected.max()
        ours, _ = features("inception", tmp_path / "random.pth", images)
        np.testing.assert_allclose(ours, expected, atol=1e-4 * float(expected.max()))


def test_only_the_standard_weights_on_50000_images_are_fid(
    inception, server, tmp_path, monkeypatch
):
    images, file = pictures(2, 8, 8, 3), tmp_path / "random.pth"
    _, other = features("inception", file, images)
    assert not other.is_fid(50_000, 50_000)
    (server.folder / "weights.pth").write_bytes(file.read_bytes())
    monkeypatch.setattr(extractors, "FID_URL", f"{server.url}/weights.pth")
    with pytest.raises(UserError, match="wrong checksum"):
        features("inception", "", images)
    for module in (extractors, sys.modules[load_features.__module__]):
        monkeypatch.setattr(module, "FID_SHA256", other.protocol["weights"])
    _, standard = features("inception", "", images)
    assert standard.is_fid(50_000, 1_281_167)
    assert not standard.is_fid(10_000, 50_000)

    monkeypatch.setattr("mmjax.experiment.features._FID_COUNT", 2)
    np.save(tmp_path / "a.npy", images)
    np.save(tmp_path / "b.npy", 255 - images)
    found = mmjax.compare(tmp_path / "a.npy", tmp_path / "b.npy", features="inception")
    assert found["fid"] == found["fd"] > 0


def dinov2_input(images, side):
    large = np.array([Image.fromarray(i).resize((side, side), Image.BICUBIC) for i in images])
    return nchw((large / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).float()


def assert_dinov2_matches(model, name):
    images = pictures(3, 32, 32, 3)
    expected = model(dinov2_input(images, 224)).pooler_output
    np.testing.assert_allclose(features("dinov2", name, images)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("trained_side", [112, 224, 518])
def test_dinov2_matches(tmp_path, trained_side):
    size = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    model = randomised(Dinov2Model(Dinov2Config(image_size=trained_side, **size)))
    model.save_pretrained(tmp_path)
    assert_dinov2_matches(model, tmp_path)


def test_the_default_dinov2_is_the_small_one_on_the_hub():
    assert_dinov2_matches(Dinov2Model.from_pretrained(on_the_hub("facebook/dinov2-small")), "")


def test_natural_images_get_the_class_token_and_three_blocks_mean_patch_tokens():
    model = Dinov2Model.from_pretrained(on_the_hub("facebook/dinov2-small"))
    images = pictures(3, 8, 8, 1).repeat(4, axis=1).repeat(4, axis=2).repeat(3, axis=3)
    images[0, 0, :2] = [[0], [255]]
    out = model(dinov2_input(images, 112), output_hidden_states=True)
    patches = (torch.layer_norm(out.hidden_states[n][:, 1:], [384]).mean(1) for n in (3, 6, 9))
    # In other units, and with channels first.
    states = 7 + nchw(images).numpy() / np.float32(10)
    network = pretrained_network(mmjax.Flow(lambda t, x: x), states, batch_size=2)
    expected = torch.stack([out.pooler_output, *patches], dim=1)
    np.testing.assert_allclose(network(states), expected, atol=1e-3)
