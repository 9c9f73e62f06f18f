"""Two real processes on loopback, started by launch/local.sh."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest

import mmjax
from mmjax.experiment.workdir import CONFIG
from mmjax.storage.files import write_record
from mmjax.training.loop import read_history
from tests.helpers import ROOT, assert_same_run, python, tiny_config


def launch(*arguments, **environment):
    environment |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu"}
    command = [ROOT / "launch/local.sh", "2", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | environment, text=True, **pipes)


def finish(process, status=0):
    out, err = process.communicate(timeout=900)
    assert process.returncode == status, err
    return out, err


def begin(workdir, config):
    write_record(workdir / "format.json", {})
    write_record(workdir / CONFIG, {"config": config.to_dict()})
    return f"--workdir={workdir}"


def wait_for(process, workdir, pattern):
    while not any(workdir.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)


@pytest.mark.slow
def test_two_processes_give_the_run_of_one_though_one_is_killed(finished, tmp_path):
    workdir = tmp_path / "run"
    process = launch(flag := begin(workdir, tiny_config()))
    wait_for(process, workdir, "stages/score-*/checkpoints/20")
    psutil.Process(process.pid).children()[-1].kill()
    process.communicate(timeout=300)
    assert process.returncode != 0
    assert not (workdir / "results.json").exists()

    out, _ = finish(launch(flag, "--config.batch_size=51"))
    assert out.count("Report:") == 1
    assert_same_run(workdir, finished)

    finish(launch("generate", flag, "--count=13", f"--out={tmp_path / 'two.npz'}"))
    mmjax.generate(finished, tmp_path / "one.npz", count=13)
    one, two = (np.load(tmp_path / f"{name}.npz")["samples"] for name in ("one", "two"))
    np.testing.assert_allclose(two, one, atol=1e-3)


@pytest.mark.slow
def test_sigterm_to_one_process_saves_for_all_and_other_devices_go_on(tmp_path):
    config = tiny_config()
    config.correctors, config.schedule.presets, config.evaluation.solvers = (), (), ()
    config.flow.update(train_steps=600, batch_size=31, checkpoint_every=600, learning_rate=1e-3)
    workdir = tmp_path / "run"
    process = launch(flag := begin(workdir, config))
    wait_for(process, workdir, "stages/flow-*/events/*")
    psutil.Process(process.pid).children()[-1].terminate()
    _, err = finish(process, 128 + signal.SIGTERM)
    assert "Traceback" not in err
    (checkpoint,) = workdir.glob("stages/flow-*/checkpoints/[0-9]*")
    assert 0 < int(checkpoint.name) == read_history(checkpoint.parents[1])[-1]["step"] < 600

    resumed = python("-m", "mmjax.main", flag, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="3")
    assert resumed.returncode == 0, resumed.stderr
    mmjax.run(config, tmp_path / "whole")
    assert_same_run(workdir, tmp_path / "whole")


@pytest.mark.slow
def test_sliced_particles_are_split_over_processes_and_their_devices(tmp_path):
    config = mmjax.load_config("fashion_swf:classes,smoke")
    config.data.source = "moons"
    config.swf.update(examples=301, particles=203, directions=24)
    config.evaluation.count = 33
    finish(launch(begin(tmp_path / "two", config), JAX_NUM_CPU_DEVICES="2"))
    mmjax.run(config, tmp_path / "one")
    assert_same_run(tmp_path / "two", tmp_path / "one")


@pytest.mark.smoke
def test_improve_and_trained_features_run_on_two_processes(tmp_path, monkeypatch):
    # The features' classifier trains at full size, which is very slow without XLA's optimisations.
    monkeypatch.setenv("XLA_FLAGS", "")
    config = mmjax.load_config("digits_improve:smoke")
    config.evaluation.features = "classifier"
    finish(launch(begin(tmp_path / "two", config)))
    results = json.loads((tmp_path / "two/results.json").read_text())
    assert results["improve"]["helped"]
    assert [row["name"] for row in mmjax.run(config, tmp_path / "one")["rows"]] == [
        row["name"] for row in results["rows"]
    ]


@pytest.mark.parametrize(("script", "first"), [("slurm", []), ("tpu", ["name", "zone"])])
def test_a_cluster_script_passes_arguments_on_as_they_are(script, first, tmp_path):
    stand_ins = {
        "srun": '[[ $SRUN_CPUS_PER_TASK == 5 ]] && exec "$@"',
        "gcloud": 'last=${*: -1}; exec bash -c "${last#--command=}"',
        "python3": f'printf "%s\\n" "$@" > {shlex.quote(str(tmp_path / "got"))}',
    }
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{line}\n")
        (tmp_path / name).chmod(0o755)
    arguments = ["--config=digits", "--workdir=my runs/$(touch ran); it's"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_CPUS_PER_TASK": "5"}
    command = [ROOT / f"launch/{script}.sh", *first, *arguments]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    got = (tmp_path / "got").read_text().splitlines()
    assert got == ["-m", "mmjax.main", *arguments, "--distributed"]
    assert not (tmp_path / "ran").exists()


OWN_ROWS = """
import sys
import numpy as np
from mmjax import processes
from mmjax.data.batches import shuffled
from mmjax.devices import spread

processes.join(sys.argv[1], 2, int(sys.argv[2]))
for epoch in range(2):
    print("rows", *spread(shuffled(0, 12, 12 * epoch, 12 * epoch + 12)).addressable_data(0))
"""


def test_two_processes_train_on_disjoint_rows_that_each_epoch_shuffles_anew():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    run = partial(python, "-c", OWN_ROWS, address, JAX_PLATFORMS="cpu", no_grpc_proxy="127.0.0.1")
    with ThreadPoolExecutor(2) as pool:
        outputs = [re.findall(r"rows (.*)", each.stdout) for each in pool.map(run, "01")]
    rows = np.array([[line.split() for line in lines] for lines in outputs], int)
    assert rows.shape == (2, 2, 6)
    for epoch in range(2):
        assert sorted(rows[:, epoch].flat) == list(range(12))
    assert set(rows[0, 0]) != set(rows[0, 1])
