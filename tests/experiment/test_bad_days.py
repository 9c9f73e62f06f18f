import signal

import numpy as np
import pytest

import mmjax
from mmjax.main import main
from mmjax.training.loop import TrainingLog
from tests.helpers import python, tiny_config

# The system refuses to let a file grow past the limit, as it does when the disk is full.
ON_A_FULL_DISK = """
import resource, sys
import mmjax
from tests.helpers import tiny_config

for limit in (500, 3_000, 20_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        mmjax.run(tiny_config(), sys.argv[1])
    except mmjax.UserError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_full_disk_is_named_and_the_run_goes_on_once_there_is_room(finished, tmp_path):
    # It would leave cut files in the caches that other tests read.
    read_only = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "inf"}
    process = python("-B", "-c", ON_A_FULL_DISK, tmp_path, **read_only)
    assert process.returncode == 0, process.stderr
    messages = process.stdout.splitlines()
    assert len(messages) == 3
    assert all(f"Cannot write {tmp_path}" in line and "disk is full" in line for line in messages)
    for row in mmjax.run(tiny_config(), tmp_path)["rows"]:
        assert (tmp_path / row["samples"]).read_bytes() == (finished / row["samples"]).read_bytes()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_in_training_saves_that_very_step(number, tmp_path, monkeypatch, capsys):
    add, steps = TrainingLog.add, iter(range(1, 99))

    def add_and_signal(log, metrics):
        add(log, metrics)
        if next(steps) == 7:
            signal.raise_signal(number)

    monkeypatch.setattr(TrainingLog, "add", add_and_signal)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    status = main(["--config=moons:smoke", f"--workdir={tmp_path}"])
    signal.signal(signal.SIGINT, before)
    assert status == 128 + number
    assert "resumes" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("stages/flow-*/checkpoints/[0-9]*")] == ["7"]


def test_nan_is_refused_with_its_example_before_a_workdir_is_made(tmp_path, capsys):
    rows = np.zeros((300, 2))
    rows[123, 1] = np.nan
    np.save(tmp_path / "rows.npy", rows)
    flags = [f"--config.data.source={tmp_path / 'rows.npy'}", f"--workdir={tmp_path / 'run'}"]
    assert main(["--config=custom", *flags]) == 1
    assert "rows.npy: example 123 holds NaN" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
