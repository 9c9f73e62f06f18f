import gzip
import hashlib

import numpy as np
import pytest

import mmjax
from mmjax import UserError
from mmjax.data.named import DOWNLOADS
from mmjax.storage.cache import download

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 4, 4), np.uint8)


def idx(array):
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    return gzip.compress(header + array.astype(np.uint8).tobytes())


@pytest.fixture(autouse=True)
def mnist(server, monkeypatch, tmp_path):
    """A small MNIST on loopback, under the real one's file names."""
    checksums = {}
    for name in DOWNLOADS["mnist"][1]:
        images = IMAGES[:20] if "train" in name else IMAGES[20:]
        content = idx(images if "images" in name else np.arange(len(images)) % 3)
        (server.folder / name).write_bytes(content)
        checksums[name] = hashlib.sha256(content).hexdigest()
    monkeypatch.setitem(DOWNLOADS, "mnist", (server.url, checksums))
    monkeypatch.chdir(tmp_path)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_data_set_is_fetched_once_and_keeps_its_makers_split(server):
    np.testing.assert_array_equal(mmjax.load_data("mnist").examples[..., 0], IMAGES)
    test = mmjax.load_data("mnist", "test")
    np.testing.assert_array_equal(test.examples[..., 0], IMAGES[20:])
    assert list(test.labels[:4]) == [0, 1, 2, 0]
    assert len(server.requests) == 4


def test_a_cut_connection_keeps_nothing_and_the_next_try_works(server, cache):
    server.cut = True
    with pytest.raises(UserError, match=r"Cannot download .* save it as"):
        mmjax.load_data("mnist")
    with pytest.raises(UserError, match="Cannot download"):
        download(f"{server.url}/train-images-idx3-ubyte.gz", None, "with no checksum")
    assert files_in(cache) == []
    server.cut = False
    assert len(mmjax.load_data("mnist").examples) == 30


def test_a_wrong_checksum_or_a_missing_file_keeps_nothing(server, cache):
    first = server.folder / next(iter(DOWNLOADS["mnist"][1]))
    first.write_bytes(idx(IMAGES[:10]))
    with pytest.raises(UserError, match="wrong checksum"):
        mmjax.load_data("mnist")
    first.unlink()
    with pytest.raises(UserError, match="404"):
        mmjax.load_data("mnist")
    assert files_in(cache) == []


def test_a_damaged_copy_is_fetched_again(server, cache):
    mmjax.load_data("mnist")
    (cache / "mnist/train-images-idx3-ubyte.gz").write_bytes(idx(IMAGES[10:]))
    np.testing.assert_array_equal(mmjax.load_data("mnist").examples[..., 0], IMAGES)
    assert len(server.requests) == 5


def test_a_local_folder_of_that_name_comes_first(server, tmp_path):
    (tmp_path / "mnist").mkdir()
    (tmp_path / "mnist/train-images-idx3-ubyte.gz").write_bytes(idx(IMAGES[:7]))
    assert len(mmjax.load_data("mnist").examples) == 7
    assert server.requests == []
