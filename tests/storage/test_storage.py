import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from mmjax import UserError
from mmjax.storage.checkpoints import open_checkpoints
from mmjax.storage.files import FORMAT_VERSION, atomic_write, read_record, write_record
from mmjax.storage.marginal_store import MarginalStore


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    def write_half():
        with atomic_write(tmp_path / "a.json") as file:
            file.write(b"{")
            raise OSError("disk full")

    write_record(tmp_path / "a.json", {"value": 1})
    with pytest.raises(OSError, match="disk full"):
        write_half()
    assert read_record(tmp_path / "a.json") == {"value": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


@pytest.mark.parametrize(
    "open_artefact",
    [
        lambda folder: read_record(folder / "format.json"),
        lambda folder: MarginalStore(folder, (1, 1, 1)),
        lambda folder: open_checkpoints(folder).__enter__(),
    ],
)
def test_a_newer_format_is_refused_untouched(tmp_path, open_artefact):
    (tmp_path / "format.json").write_text(json.dumps({"format_version": FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="Upgrade mmjax"):
        open_artefact(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["format.json"]


def test_a_store_continues_where_it_stopped_and_keeps_float32_exactly(tmp_path):
    states = np.random.default_rng(0).normal(size=(3, 1500, 2, 2)).astype(np.float32)
    MarginalStore(tmp_path, states.shape).append(states[:, :1024])
    store = MarginalStore(tmp_path, states.shape)
    assert store.filled == 1024
    store.append(states[:, 1024:])
    times, paths = np.array([2, 0, 1, 2]), np.array([1499, 0, 1024, 1499])
    np.testing.assert_array_equal(store.read(times, paths), states[times, paths], strict=True)


def test_a_store_under_a_relative_path_notices_lost_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = Path("..", tmp_path.name)
    MarginalStore(folder, (1, 4, 2)).append(np.ones((1, 4, 2), np.float32))
    shutil.rmtree(folder / "states/c")
    with pytest.raises(UserError, match="missing"):
        MarginalStore(folder, (1, 4, 2)).read(np.array([0]), np.array([3]))


def test_a_half_written_checkpoint_is_gone_once_a_writer_opens_but_not_a_reader(tmp_path):
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, {"weights": {"w": np.ones(2)}})
    half_written = tmp_path / "2.orbax-checkpoint-tmp"
    half_written.mkdir()
    for n in range(3_000):
        (half_written / str(n)).touch()
    with open_checkpoints(tmp_path, read_only=True) as checkpoints:
        assert checkpoints.step == 1
    assert len(list(half_written.iterdir())) == 3_000
    with open_checkpoints(tmp_path):
        assert not half_written.exists()


def test_a_checkpoint_with_one_changed_bit_is_refused(tmp_path):
    # Random bytes are stored uncompressed, where orbax has no check of its own.
    parts = {"ema": {"w": np.random.default_rng(0).integers(0, 2**32, 50_000, np.uint32)}}
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save(1, parts)
    with open_checkpoints(tmp_path, read_only=True) as checkpoints:
        restored = checkpoints.restore(parts, sharding)
    np.testing.assert_array_equal(restored["ema"]["w"], parts["ema"]["w"])

    largest = max(tmp_path.glob("1/ema/**/d/*"), key=lambda path: path.stat().st_size)
    content = bytearray(largest.read_bytes())
    content[len(content) // 2] ^= 1
    largest.write_bytes(content)
    with (
        open_checkpoints(tmp_path, read_only=True) as checkpoints,
        pytest.raises(UserError, match="match its checksum"),
    ):
        checkpoints.restore(parts, sharding)
