import json

import numpy as np
import pytest

import mmjax
from mmjax.experiment.checks import check_config
from mmjax.experiment.studies import STUDIES, study_configs
from mmjax.sampling.presets import PRESETS
from mmjax.storage.tensors import read_tensors
from tests.helpers import tiny_config


def stored_times(workdir, side):
    records = workdir.glob(f"stages/{side}-*/inputs.json")
    return sorted(json.loads(path.read_text())["inputs"]["at_steps"] for path in records)


def test_the_cifar_studies_have_the_papers_settings():
    points = {}
    for name, _, config in study_configs(mmjax.load_config("cifar_studies")):
        check_config(config)
        points.setdefault(name, []).append(config)
    assert [config.score.sigma for config in points["sigma"]] == [0.001, 0.003, 0.005, 0.01]
    assert all(config.schedule.scale_presets for config in points["sigma"])
    assert PRESETS["cifar10_score_1"].for_sigma(0.01).entries == {10: (1, 0)}
    assert len(points["parallel"][0].schedule.presets) == 7
    assert points["rk4"][0].evaluation.plain_budgets == (40, 44, 48, 52, 56, 60, 80, 160, 200, 400)


@pytest.mark.slow
def test_studies_share_the_runs_stages_and_leave_its_results_as_they_were(workdir):
    config, before = tiny_config(), json.loads((workdir / "results.json").read_text())
    config.schedule.presets, config.correctors = ("cifar10_classifier_1",), ("classifier",)
    config.studies, config.diagnosis.count = ("alone", "reference"), 32
    results = mmjax.run(config, workdir)
    assert results["rows"][0] == before["rows"][0]
    (alone,) = results["studies"]["alone"]["points"].values()
    assert alone["networks"].items() <= before["networks"].items()
    steps = [[e["step"] for e in row["corrections"]] for row in alone["rows"] if row["corrector"]]
    assert steps == [[8], [10]]
    train, test = (p["rows"][0] for p in results["studies"]["reference"]["points"].values())
    assert train["samples"] == test["samples"]
    assert train["metrics"] != test["metrics"] == results["rows"][0]["metrics"]

    diagnosis, page = results["diagnosis"], (workdir / "report.html").read_text()
    assert np.all(
        np.array(diagnosis["bounds"]["plain"]) <= 1.1 * np.array(diagnosis["bounds"]["lemma"])
    )
    planes = read_tensors(workdir / diagnosis["changes"])[0]["features"]
    assert {time: plane.shape for time, plane in planes.items()} == dict.fromkeys(
        ["0.8", "1"], (2, 32, 2)
    )
    assert all(
        text in page for text in ("Each time alone", "The paper&#39;s bounds", "of its spread")
    )


@pytest.mark.slow
def test_interpolation_stores_only_the_two_ends_and_a_poor_round_trip_is_named(tmp_path, caplog):
    config = tiny_config()
    config.flow.update(coupling="independent", train_steps=200, checkpoint_every=200)
    config.sampler.steps, config.correctors, config.score.at_steps = 2, ("score",), ()
    config.schedule.update(presets=(), parallel=True, search="whole")
    config.marginals.interpolate, config.diagnosis.count = True, 32
    results = mmjax.run(config, tmp_path)
    assert stored_times(tmp_path, "backward") == [[0, 2]]
    assert results["diagnosis"]["warning"] in caplog.text
    assert "can&#39;t be trusted" in (tmp_path / "report.html").read_text()

    rows = [row for row in results["rows"] if row["corrector"]]
    assert [(row["nfe"], row["cost"] > 2) for row in rows] == [(2, True)] * 2
    assert mmjax.load(tmp_path, row=rows[0]["name"]).parallel


def test_an_unfinished_store_of_more_times_is_not_filled_for_fewer(workdir):
    for progress in workdir.glob("stages/backward-*/progress.json"):
        progress.unlink()
    config = tiny_config()
    config.correctors, config.score.at_steps, config.score.train_steps = ("score",), (10,), 1
    config.schedule.update(presets=(), max_corrections=0)
    mmjax.run(config, workdir)
    assert stored_times(workdir, "backward") == [[8, 10], [10]]
    with pytest.raises(mmjax.UserError, match="takes no cond="):
        mmjax.load(workdir).from_noise(np.zeros((1, 2)), cond=np.array([1]))


@pytest.mark.smoke
def test_every_study_runs_on_one_flow_and_one_set_of_marginals(tmp_path):
    config = mmjax.load_config("digits_studies:smoke")
    config.studies, config.sampler.steps = tuple(STUDIES), 2
    studies = mmjax.run(config, tmp_path)["studies"]
    assert list(studies) == list(STUDIES)
    assert len(list(tmp_path.glob("stages/flow-*"))) == 1
    assert stored_times(tmp_path, "backward") == stored_times(tmp_path, "forward") == [[0, 1, 2]]
    corrected = (point["rows"][1] for point in studies["flow_corrector"]["points"].values())
    assert [row["nfe"] - 4 for row in corrected] == [2, 6, 20] * 2
    assert len(list(tmp_path.glob("stages/flow_corrector-*"))) == 2
