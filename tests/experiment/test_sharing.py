import json
import tarfile

import jax
import numpy as np
import pytest

import mmjax
from mmjax import UserError
from mmjax.main import main
from tests.helpers import ROOT, gaussian_velocity, tiny_config

KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_shared_run_gives_the_same_samples_and_holds_only_weights(finished, tmp_path, capsys):
    assert main(["share", f"--workdir={finished}", "--out=shared"]) == 0
    shared = tmp_path / "shared"
    assert {path.name for path in shared.glob("[!.]*")} == {"format.json", "results.json", "stages"}
    kinds = {path.name.split("-")[0] for path in shared.glob("stages/*")}
    assert kinds == {"flow", "score", "classifier"}
    assert not list(shared.glob("stages/*/checkpoints/*/optimizer"))
    for row in ("eulerx10+cifar10_score_1", "eulerx10+cifar10_classifier_1"):
        ours, theirs = (mmjax.load(each, row=row) for each in (shared, finished))
        # The weights, and with them the samples.
        pairs = (jax.tree.leaves((s.velocity, s.corrections)) for s in (ours, theirs))
        for one, other in zip(*pairs, strict=True):
            np.testing.assert_array_equal(one, other)
    assert mmjax.generate("shared", "a.npz", count=4, row="eulerx10") == 4
    assert mmjax.load_flow("shared")(0.5, np.zeros((1, 2), np.float32)).shape == (1, 2)
    assert main(["share", f"--workdir={finished}", "--out=shared"]) == 1
    assert "new or empty folder" in capsys.readouterr().err


def test_source_points_are_shared_only_when_asked(tmp_path):
    data, source = np.random.default_rng(0).standard_normal((2, 400, 2), np.float32)
    np.save("data.npy", data)
    np.save("source.npy", source)
    config = tiny_config()
    config.data.source, config.correctors, config.schedule.presets = "data.npy", (), ()
    config.flow.update(pretrained="mine:flow", source="source.npy")
    config.improve.update(budget=1.0, count=400, solvers=("euler",))
    config.sampler.steps, config.evaluation.solvers = 1, ()
    mmjax.run(config, "run", flow=gaussian_velocity)

    def holds_rows(folder):
        content = b"".join(path.read_bytes() for path in files_in(tmp_path / folder))
        return any(row.tobytes() in content for row in (*data, *source))

    mmjax.share("run", "shared")
    assert holds_rows("run")
    assert not holds_rows("shared")
    with pytest.raises(UserError, match="with --source"):
        mmjax.generate("shared", "a.npz", flow=gaussian_velocity)
    for name in ("run", "shared"):
        mmjax.generate(name, f"{name}.npz", source="source.npy", flow=gaussian_velocity)
    np.testing.assert_array_equal(np.load("shared.npz")["samples"], np.load("run.npz")["samples"])

    mmjax.share("run", "whole", with_data=True)
    samples = (mmjax.load(name, gaussian_velocity)(KEY, 8) for name in ("whole", "run"))
    np.testing.assert_array_equal(*samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["format_1/trained", "format_1/imported", "format_1/sliced", "format_1_classes/improved"],
)
def test_every_kind_of_stored_run_is_shared_whole(name, tmp_path):
    workdir = tmp_path / name
    with tarfile.open(ROOT / f"tests/fixtures/{workdir.parent.name}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    mmjax.share(workdir, "shared")
    rows = json.loads((workdir / "results.json").read_text())["rows"]
    for row in {row["corrector"]: row["name"] for row in rows}.values():
        models = (vars(mmjax.load(each, row=row)) for each in ("shared", workdir))
        for one, other in zip(*map(jax.tree.leaves, models), strict=True):
            np.testing.assert_array_equal(one, other)
    assert {path.suffix for path in files_in(tmp_path / "shared")}.isdisjoint({".npz", ".html"})


def test_a_stage_outside_the_workdir_is_not_copied(workdir, tmp_path):
    results = json.loads((workdir / "results.json").read_text())
    results["networks"]["flow"] = f"../stages/{results['networks']['flow']}"
    (workdir / "results.json").write_text(json.dumps(results))
    with pytest.raises(UserError, match="lacks the stage"):
        mmjax.share(workdir, "shared")
    assert not (tmp_path / "shared").exists()
