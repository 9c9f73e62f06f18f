import os
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmjax import UserError, load_data
from mmjax.data import decoded, mapped
from mmjax.data.sources import read_source

IMAGES = np.random.default_rng(0).integers(0, 256, (22, 8, 8, 3), dtype=np.uint8)
LABELS = np.arange(22) % 5


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(decoded, "_SLOW_BYTES", 0)


@pytest.mark.parametrize("suffix", ["", ".npz"])
def test_imagenet_from_its_original_files(suffix, tmp_path, all_large):
    names = [f"Imagenet8_train_part{1 + n // 5}/train_data_batch_{n + 1}" for n in range(10)]
    for n, name in enumerate([*names, "val_data"]):
        (path := tmp_path / f"{name}{suffix}").parent.mkdir(exist_ok=True)
        planes = IMAGES[2 * n : 2 * n + 2].transpose(0, 3, 1, 2).reshape(2, -1)
        batch = {"data": planes, "labels": (LABELS[2 * n : 2 * n + 2] + 1).tolist()}
        np.savez(path, **batch) if suffix else path.write_bytes(pickle.dumps(batch, protocol=3))
    source = read_source(tmp_path)
    assert isinstance(source.train.examples, np.memmap)
    np.testing.assert_array_equal(source.test.examples, IMAGES[20:])
    for found, expected in zip(load_data(tmp_path), (IMAGES, LABELS), strict=True):
        np.testing.assert_array_equal(found, expected)
    (tmp_path / f"{names[6]}{suffix}").unlink()
    with pytest.raises(UserError, match="train_data_batch_7 is missing"):
        load_data(tmp_path)


def test_a_large_folder_is_decoded_once_until_it_changes(tmp_path, cache, all_large, monkeypatch):
    for n, split in enumerate(["train_64x64", "train_64x64", "valid_64x64"]):
        (tmp_path / split).mkdir(exist_ok=True)
        Image.fromarray(IMAGES[n]).save(tmp_path / split / f"{n}.bmp")
    np.testing.assert_array_equal(load_data(tmp_path, "test").examples, IMAGES[2:3])
    with monkeypatch.context() as patch:
        patch.setattr("mmjax.data.folders.read_image", None)
        np.testing.assert_array_equal(load_data(tmp_path).examples, IMAGES[:3])

    before = (changed := tmp_path / "train_64x64/1.bmp").stat()
    Image.fromarray(IMAGES[9]).save(changed)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(load_data(tmp_path).examples, IMAGES[[0, 9, 2]])
    assert load_data(tmp_path, image_size=4).examples.shape == (3, 4, 4, 3)
    assert len(list(cache.glob("data/*"))) == 3


@given(st.lists(st.integers(0, 21), max_size=30), st.integers(1, 2_000))
def test_rows_of_a_mapped_file_come_in_the_order_asked(rows, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mapped, "IN_MEMORY_BYTES", window)
        array = mapped.joined(np.array_split(IMAGES, 3))
        assert isinstance(array, np.memmap)
        np.testing.assert_array_equal(mapped.take_rows(array, np.array(rows, int)), IMAGES[rows])
