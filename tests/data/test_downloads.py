import gzip
import hashlib
from concurrent.futures import ThreadPoolExecutor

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
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


def test_a_data_set_is_fetched_once_and_keeps_its_makers_split(server):
    np.testing.assert_array_equal(mmjax.load_data("mnist").examples[..., 0], IMAGES)
    test = mmjax.load_data("mnist", "test")
    np.testing.assert_array_equal(test.examples[..., 0], IMAGES[20:])
    assert list(test.labels[:4]) == [0, 1, 2, 0]
    assert len(server.requests) == 4


@pytest.mark.parametrize(
    ("faults", "sent"),
    [(["busy"], 1), (["cut"], 1), (["cut", "busy", "cut"], 1), (["cut", "whole"], 1.5)],
)
def test_a_download_goes_on_after_a_fault(server, faults, sent):
    content = np.random.default_rng(0).bytes(2**19)
    (server.folder / "a").write_bytes(content)
    server.faults += faults
    assert download(f"{server.url}/a", None, "with no checksum").read_bytes() == content
    assert (server.faults, server.sent) == ([], sent * len(content))


@pytest.mark.parametrize("fault", ["cut", "busy"])
def test_a_lasting_fault_keeps_nothing_and_the_next_try_works(server, cache, monkeypatch, fault):
    monkeypatch.setattr("urllib3.Retry.sleep", lambda *_: None)
    server.faults = [fault] * 100
    with pytest.raises(UserError, match=r"Cannot download .* save it as"):
        mmjax.load_data("mnist")
    with pytest.raises(UserError, match="Cannot download"):
        download(f"{server.url}/train-images-idx3-ubyte.gz", None, "with no checksum")
    assert files_in(cache) == []
    server.faults = []
    assert len(mmjax.load_data("mnist").examples) == 30


def test_four_jobs_that_start_together_download_once(server):
    (server.folder / "a").write_bytes(bytes(2**22))
    # Each takes the lock through its own open file, as a process would.
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(download, f"{server.url}/a", None, "shared") for _ in range(4)]
    assert [job.result().stat().st_size for job in jobs] == [2**22] * 4
    assert server.requests == ["/a"]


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
