import shutil

import pytest
from filelock import FileLock

import mmjax
from tests.helpers import tiny_config


@pytest.fixture(scope="session")
def finished(tmp_path_factory, worker_id):
    """An undisturbed run of the tiny config, made once for all test processes. Don't change it."""
    base = tmp_path_factory.getbasetemp()
    workdir = (base if worker_id == "master" else base.parent) / "finished"
    with FileLock(workdir.with_suffix(".lock")):
        if not (workdir / "results.json").exists():
            mmjax.run(tiny_config(), workdir)
    return workdir


@pytest.fixture
def workdir(finished, tmp_path):
    """A copy of that run, in another place."""
    return shutil.copytree(finished, tmp_path / "copy")
