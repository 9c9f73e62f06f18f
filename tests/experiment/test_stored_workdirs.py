"""Workdirs of released formats must keep opening. Add a fixture for a new one; never remake one.

format_1 is a run on the digits, with a UNet flow and MLP correctors four channels wide.
"""

import json
import tarfile

import jax
import numpy as np
import pytest

import mmjax
from mmjax.experiment.workdir import stored_config
from mmjax.randomness import derive_seed
from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["format_1"])
def test_a_stored_workdir_gives_its_samples_and_is_not_redone(tmp_path, name):
    with tarfile.open(ROOT / f"tests/fixtures/{name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    workdir = tmp_path / name
    stored = json.loads((workdir / "results.json").read_text())
    for row in stored["rows"]:
        x = mmjax.load(workdir, row=row["name"])(jax.random.key(derive_seed(0, "evaluation")), 8)
        expected = np.load(workdir / row["samples"])["samples"]
        np.testing.assert_allclose(127.5 * (1 + x.clip(-1, 1)), expected, atol=0.51)
    again = mmjax.run(stored_config(workdir), workdir)
    assert (again["networks"], again["rows"]) == (stored["networks"], stored["rows"])
