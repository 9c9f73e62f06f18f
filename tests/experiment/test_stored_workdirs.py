"""Workdirs of released formats must keep opening. Add a fixture for a new one; never remake one.

format_1 holds three tiny runs on the digits: `trained` has a UNet flow and every corrector,
`imported` a diffusers model with random weights, and `sliced` a sliced flow. format_1_classes
holds a guided conditional flow on the moons, with the sampler that `improve` saved for it.
"""

import json
import tarfile

import numpy as np
import pytest

import mmjax
from mmjax.experiment.workdir import stored_config
from mmjax.randomness import derive_seed
from tests.helpers import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["format_1/trained", "format_1/imported", "format_1/sliced", "format_1_classes/improved"],
)
def test_a_stored_workdir_gives_its_samples_and_trains_nothing_anew(name, tmp_path, monkeypatch):
    workdir = tmp_path / name
    with tarfile.open(ROOT / f"tests/fixtures/{workdir.parent.name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(workdir.parent)
    before, stages = json.loads((workdir / "results.json").read_text()), set(workdir.glob("*/*"))
    for row in before["rows"]:
        out, seed = f"{row['name']}.npz", derive_seed(0, "evaluation")
        mmjax.generate(workdir, out, count=8, seed=seed, row=row["name"])
        expected = np.load(workdir / row["samples"])["samples"]
        level = 1 if expected.dtype == np.uint8 else 1e-3
        np.testing.assert_allclose(np.load(out)["samples"].astype(float), expected, atol=level)
    again = mmjax.run(stored_config(workdir), workdir)
    # The search and the sliced corrector have later versions, which work beside the stored ones.
    redone = {"sliced", "improve", "tuning"} & {path.name.split("-")[0] for path in stages}
    added = {path.name.split("-")[0] for path in set(workdir.glob("*/*")) - stages}
    assert added <= {"results"} | (
        redone and redone | {"forward", "backward", "samples", "metrics"}
    )
    assert all(again["networks"][k] == v for k, v in before["networks"].items() if k not in redone)
    rows = {row["name"]: row | {"baseline": None} for row in again["rows"]}
    untuned = [row for row in before["rows"] if "+" not in row["name"] or "cifar10" in row["name"]]
    assert all(rows[r["name"]] == r | {"baseline": None} for r in untuned if "times" not in r)
    assert all(path.exists() for path in stages)
