"""Float arrays that are not images, such as latents, stay floats in their own shape."""

import json

import numpy as np
import pytest

import mmjax
from mmjax import UserError
from mmjax.data.dataset import Dataset, Source, Subset
from mmjax.data.splits import split_source
from mmjax.data.units import Units
from mmjax.experiment.autoconfig import autoconfigure
from mmjax.experiment.checks import check_data
from mmjax.main import main


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def splits_of(examples):
    return split_source(Source(Dataset(examples)))


@pytest.mark.parametrize(
    ("shape", "scales"),
    [
        ((20, 20, 4), (1, 1, 4)),
        ((4, 20, 20), (4, 1, 1)),
        ((8, 8, 4), (8, 8, 4)),
        ((100, 3), (100, 3)),
        ((20, 30), (20, 30)),
        ((2, 3, 4, 5), (2, 3, 4, 5)),
    ],
)
def test_a_grid_is_standardised_by_channel_and_other_arrays_by_coordinate(shape, scales):
    examples = (normal(50, *shape) + 3) * np.exp(3 * normal(*scales))
    examples = np.where(np.arange(np.prod(scales)).reshape(scales), examples, 7)
    fitted = Units.fit(Subset.whole(Dataset(examples)), standardise=True)
    units = Units.from_record(json.loads(json.dumps(fitted.record())))
    assert (units, np.shape(units.scale), units.images) == (fitted, scales, False)
    x = units.encode(examples)
    deviations = x.std(axis=tuple(np.flatnonzero(np.array([1, *scales]) == 1))).ravel()
    np.testing.assert_allclose(deviations, np.arange(len(deviations)) > 0, atol=1e-4)
    decoded = units.decode(x)
    np.testing.assert_allclose(decoded / examples, np.ones_like(examples), rtol=0.01, strict=True)


def test_the_records_of_images_and_rows_have_no_new_key():
    for examples in (np.zeros((2, 4, 4, 3), np.uint8), normal(2, 3)):
        units = Units.fit(Subset.whole(Dataset(examples)), standardise=True)
        assert list(units.record()) == ["shape", "centre", "scale"]
        assert Units.from_record(units.record()) == units


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((8, 8, 4), "unet"),
        ((8, 8, 16), "unet"),
        ((4, 8, 8), "mlp"),
        ((16, 8, 8), "mlp"),
        ((100, 3), "mlp"),
        ((2, 3, 4, 5), "mlp"),
    ],
)
def test_a_unet_is_chosen_only_for_channels_last(shape, kind):
    config, splits = mmjax.load_config("custom"), splits_of(normal(200, *shape))
    autoconfigure(config, splits)
    check_data(config, splits, None)
    assert config.flow.net.kind == kind


@pytest.mark.parametrize(
    "settings",
    [
        {"data.flip": True},
        {"classifier.clip_final": True},
        {"evaluation.features": "dinov2"},
        {"method": "swf", "swf.task": "inpainting"},
    ],
)
def test_settings_for_images_are_refused(tmp_path, settings):
    np.save(tmp_path / "x.npy", normal(200, 8, 8, 4))
    config = mmjax.default_config()
    config.update_from_flattened_dict(settings | {"data.source": str(tmp_path / "x.npy")})
    with pytest.raises(UserError, match=r"(for|needs) images"):
        mmjax.run(config, tmp_path / "run")


def test_settings_and_sources_that_disagree_are_refused():
    with pytest.raises(UserError, match="digits holds images"):
        mmjax.load_data("digits", images="no")
    with pytest.raises(UserError, match=r"for images, but data\.images=no"):
        mmjax.load_data("moons", images="no", pixel_range=(0, 1))
    config, floats = mmjax.default_config(), normal(300, 4, 4, 3)
    with pytest.raises(UserError, match=r"Only one of flow\.source"):
        check_data(config, splits_of(floats), splits_of(np.uint8(50 * abs(floats))))
    config.flow.net.kind = "unet"
    with pytest.raises(UserError, match=r"not \(16, 3\)\. Use mlp"):
        check_data(config, splits_of(floats.reshape(-1, 16, 3)), None)


def test_a_test_split_and_samples_are_read_as_their_data_is(tmp_path):
    # Alone, these would be read as black and white images.
    signals, flags = normal(40, 30, 2), np.float32(normal(40, 30, 2) > 0)
    np.savez(tmp_path / "x.npz", x_train=signals, x_test=flags)
    found = mmjax.load_data(tmp_path / "x.npz", "test").examples
    np.testing.assert_array_equal(found, flags, strict=True)
    np.save(tmp_path / "flags.npy", flags)
    assert mmjax.compare(tmp_path / "flags.npy", tmp_path / "x.npz")["fd"] > 1


def test_a_run_keeps_floats_that_could_be_taken_for_images(tmp_path, capsys):
    fields = np.random.default_rng(0).random((200, 3, 5, 5), np.float32)
    np.save(data := tmp_path / "fields.npy", fields)
    assert mmjax.load_data(data).images
    settings = {"data.source": data, "data.images": "no", "improve.budget": 0, "diagnosis.count": 0}
    flags = (f"--config.{key}={value}" for key, value in settings.items())
    assert main(["--config=custom:smoke", f"--workdir={tmp_path / 'run'}", *flags]) == 0
    page = (tmp_path / "run/report.html").read_text()
    assert "principal components" in page
    assert "training image" not in page

    mmjax.share(tmp_path / "run", shared := tmp_path / "shared")
    for name in ("x.npz", "x.csv"):
        mmjax.generate(shared, tmp_path / name, count=64)
    samples = np.load(tmp_path / "x.npz")["samples"]
    assert (samples.shape, samples.dtype) == ((64, 3, 5, 5), np.float32)
    assert samples.mean() == pytest.approx(0.5, abs=0.05)
    rows = mmjax.load_data(tmp_path / "x.csv").examples
    np.testing.assert_array_equal(rows, samples.reshape(64, -1))
    with pytest.raises(UserError, match="floats, not images"):
        mmjax.generate(shared, tmp_path / "pngs")

    found = mmjax.invert_data(shared, data, tmp_path / "z.npz", solver="euler", trace="hutchinson")
    assert "bits_per_dim" not in found
    np.testing.assert_allclose(np.load(tmp_path / "z.npz")["reconstructions"], fields, atol=0.02)

    capsys.readouterr()
    assert main(["compare", str(tmp_path / "x.npz"), str(data), "--images=no"]) == 0
    assert json.loads(capsys.readouterr().out)["copies"] == 0
