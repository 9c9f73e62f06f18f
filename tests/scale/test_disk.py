import logging
import shutil
from types import SimpleNamespace

import fsspec
import jax
import numpy as np
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.memory import MemoryFileSystem

import mmjax
from mmjax.experiment.context import stages_of
from mmjax.experiment.workdir import claim
from mmjax.storage.paths import as_path
from mmjax.storage.samples import read_npz, write_npz
from tests.helpers import tiny_config


@pytest.fixture
def no_room(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1_000))


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        # Two sides of 2,100 paths at two times, in two float32s. The correctors share them.
        ({}, "67.2kB"),
        ({"correctors": ("score",), "score.at_steps": ()}, "185kB"),
        ({"correctors": ("score",), "score.at_steps": (), "marginals.interpolate": True}, "33.6kB"),
        ({"studies": ("sigma", "interpolated")}, "101kB"),
    ],
)
def test_too_little_space_is_refused_before_any_training(changes, size, no_room, tmp_path):
    config = tiny_config()
    config.update_from_flattened_dict(changes | {"schedule.presets": ()})
    with pytest.raises(mmjax.UserError, match=rf"need {size}.*1.00kB free.*interpolate"):
        mmjax.run(config, tmp_path)
    assert not list(tmp_path.glob("stages/*/checkpoints"))


def test_finished_correctors_need_no_space(workdir, no_room, caplog):
    for store in workdir.glob("stages/*ward-*"):
        shutil.rmtree(store)
    with caplog.at_level(logging.INFO, "mmjax"):
        assert mmjax.run(tiny_config(), workdir)["rows"]
    assert "will take" not in caplog.text


class Bucket(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs://"))

    def glob(self, pattern):
        return [path.lstrip("/") for path in super().glob(pattern)]


@pytest.fixture
def tensorflow(tmp_path_factory, monkeypatch):
    """A TensorFlow that epath has already found, and that fails if it is used."""
    folder = tmp_path_factory.mktemp("packages")
    (folder / "tensorflow.py").write_text("raise RuntimeError('TensorFlow was used.')")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("EPATH_USE_TF", "true")
    # Beside TensorFlow, epath would ask Google what kind of bucket it is.
    monkeypatch.setattr(gpath, "_is_zonal_gcs_bucket", lambda name: False, raising=False)
    gpath._is_tf_installed.cache_clear()
    assert gpath._is_tf_installed()
    yield
    gpath._is_tf_installed.cache_clear()


def test_stages_samples_and_sliced_flows_are_kept_in_a_bucket(tensorflow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmjax.storage.paths.find_spec", lambda name: None)
    with pytest.raises(mmjax.UserError, match="gcs extra"):
        as_path("gs://bucket/run")
    monkeypatch.setattr("mmjax.storage.paths.find_spec", lambda name: True)
    monkeypatch.setattr(backend.fsspec_backend, "_get_filesystem", lambda name: Bucket())
    x, key = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32), jax.random.key(0)
    with claim(workdir := as_path("gs://bucket/run")):
        write_npz(
            path := stages_of(workdir).stage("samples", {"n": 1}).folder / "x.npz", [x], len(x)
        )
    assert stages_of(workdir).earlier_inputs("samples") == [{"n": 1}]
    with pytest.raises(mmjax.UserError, match="Another process wrote"):
        write_npz(path, [-x], len(x), overwrite=False)
    np.testing.assert_array_equal(read_npz(path), x)

    flow = mmjax.swf.fit(x, key=key, particles=50, directions=8, workdir="gs://bucket/swf")
    (kept,) = fsspec.filesystem("memory").glob("/bucket/swf/*/*.safetensors")
    np.testing.assert_array_equal(mmjax.swf.load(f"gs:/{kept}").sample(key, 4), flow.sample(key, 4))
    assert not list(tmp_path.iterdir())
