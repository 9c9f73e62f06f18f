import json
import signal

import pytest

from mmjax.experiment.workdir import CONFIG
from mmjax.storage.files import write_record
from tests.helpers import python, tiny_config

# Runs the command line, and dies just before the nth file that matches the pattern lands.
DYING_RUN = """
import os, pathlib, signal, sys
from mmjax.main import main

workdir, pattern, nth = sys.argv[1:]
matches = []

def die_before_renaming(event, arguments):
    if event == "os.rename":
        matches.append(pathlib.Path(arguments[1]).match(pattern))
        if sum(matches) == int(nth):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(die_before_renaming)
sys.exit(main([f"--workdir={workdir}"]))
"""

DEATHS = [
    ("flow-*/checkpoints/40", 1),
    ("backward-*/progress.json", 2),
    ("score-*/history.json", 2),
    ("forward-*/progress.json", 3),
    ("classifier-*/history.json", 3),
    ("tuning-*/trials/trial-*.json", 5),
    ("samples-*/samples.npz", 2),
    ("results.json", 2),
]


def outcome(workdir):
    rows = json.loads((workdir / "results.json").read_text())["rows"]
    return [(row | {"seconds": None}, (workdir / row["samples"]).read_bytes()) for row in rows]


@pytest.mark.slow
def test_a_run_killed_in_every_stage_ends_with_the_same_samples(finished, tmp_path):
    workdir = tmp_path / "run"
    write_record(workdir / "format.json", {})
    write_record(workdir / CONFIG, {"config": tiny_config().to_dict()})
    for pattern, nth in DEATHS:
        process = python("-c", DYING_RUN, workdir, pattern, nth)
        assert process.returncode == -signal.SIGKILL, (pattern, process.stderr)
    process = python("-m", "mmjax.main", f"--workdir={workdir}")
    assert process.returncode == 0, process.stderr
    assert outcome(workdir) == outcome(finished)
