import io
import os
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import mmjax
from mmjax import UserError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="array_record is for Linux")
os.environ["NO_GCE_CHECK"] = "true"


class Shades(tfds.core.GeneratorBasedBuilder):
    """Flat grey images whose brightness is ten times their class."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        image = tfds.features.Image(shape=(None, None, 1))
        features = {"photo": image, "shade": tfds.features.ClassLabel(num_classes=20)}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, downloads):
        splits = {"train": range(15), "validation": range(15, 20)}
        return {split: self._generate_examples(shades) for split, shades in splits.items()}

    def _generate_examples(self, shades):
        for n in shades:
            # Already encoded, since encoding is what needs TensorFlow.
            png = io.BytesIO()
            Image.fromarray(np.full(self._size(n), 10 * n, np.uint8)).save(png, "PNG")
            yield n, {"photo": png.getvalue(), "shade": n}

    def _size(self, n):
        return 4, 6


class UnevenShades(Shades):
    def _size(self, n):
        return 4 + n, 6


class ShadesThatNeedTensorflow(Shades):
    def _split_generators(self, downloads):
        raise ModuleNotFoundError(name="tensorflow")


class Sentences(Shades):
    def _info(self):
        features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
        return tfds.core.DatasetInfo(builder=self, features=features)


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))


def test_a_data_set_is_prepared_once_and_read_with_its_labels_and_splits(monkeypatch):
    everything = mmjax.load_data("tfds:shades")
    assert (everything.examples.shape, everything.examples.dtype) == ((20, 4, 6, 1), np.uint8)
    np.testing.assert_array_equal(everything.examples[:, 0, 0, 0], 10 * everything.labels)
    monkeypatch.delattr(Shades, "_generate_examples")
    assert sorted(mmjax.load_data("tfds:shades:1.0.0", "test").labels) == [15, 16, 17, 18, 19]


def test_images_of_several_sizes_need_an_image_size():
    with pytest.raises(UserError, match="image_size"):
        mmjax.load_data("tfds:uneven_shades")
    assert mmjax.load_data("tfds:uneven_shades", image_size=3).examples.shape == (20, 3, 3, 1)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someones:shades", "no other options"),
        ("shades/data_dir=elsewhere", "no other options"),
        ("shadez", "no data set of that name"),
        ("sentences", r"none of its features \['text'\]"),
        ("shades_that_need_tensorflow", "tfds extra"),
    ],
)
def test_a_data_set_that_cannot_be_had_says_why(name, message):
    with pytest.raises(UserError, match=message):
        mmjax.load_data(f"tfds:{name}")


def test_a_system_without_array_record_is_told_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "array_record", None)
    with pytest.raises(UserError, match="needs array_record"):
        mmjax.load_data("tfds:shades")
