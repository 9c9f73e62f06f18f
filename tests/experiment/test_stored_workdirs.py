"""Workdirs of released formats must keep opening. Add a fixture for a new one; never remake one.

format_1 holds three tiny runs on the digits: `trained` has a UNet flow and every corrector,
`imported` a diffusers model with random weights, and `sliced` a sliced flow.
"""

import json
import tarfile

import numpy as np
import pytest

import mmjax
from mmjax.experiment.workdir import stored_config
from mmjax.randomness import derive_seed
from tests.helpers import ROOT


@pytest.fixture(params=["format_1"])
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(ROOT / f"tests/fixtures/{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path / request.param)
    return tmp_path / request.param


@pytest.mark.parametrize("name", ["trained", "imported", "sliced"])
def test_a_stored_workdir_gives_its_samples_and_is_not_redone(stored, name):
    workdir = stored / name
    before, stages = json.loads((workdir / "results.json").read_text()), set(workdir.glob("*/*"))
    for row in before["rows"]:
        out, seed = f"{row['name']}.npz", derive_seed(0, "evaluation")
        mmjax.generate(workdir, out, count=8, seed=seed, row=row["name"])
        expected = np.load(workdir / row["samples"])["samples"]
        np.testing.assert_allclose(np.load(out)["samples"].astype(int), expected, atol=1)
    again = mmjax.run(stored_config(workdir), workdir)
    assert (again["networks"], again["rows"]) == (before["networks"], before["rows"])
    assert {path.name[:7] for path in set(workdir.glob("*/*")) - stages} <= {"results"}
