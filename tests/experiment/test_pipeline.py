import json
import shutil

import jax
import numpy as np
import ot
import pytest
from PIL import Image

import mmjax
from mmjax import UserError
from mmjax.data.dataset import Subset
from mmjax.evaluation.evaluator import Evaluator
from mmjax.evaluation.examples import Examples
from mmjax.experiment.rows import uniform_samplers
from mmjax.experiment.workdir import claim
from mmjax.randomness import derive_seed
from tests.helpers import tiny_config


def results_of(workdir):
    return json.loads((workdir / "results.json").read_text())


def stage_files(workdir):
    files = (path for path in (workdir / "stages").rglob("*") if path.is_file())
    return {path: path.stat().st_mtime_ns for path in files if "results-" not in path.parent.name}


def kinds_added(workdir, config):
    before = stage_files(workdir)
    mmjax.run(config, workdir)
    after = stage_files(workdir)
    assert before.items() <= after.items()
    return {path.relative_to(workdir).parts[1].split("-")[0] for path in after.keys() - before}


def test_each_row_reports_its_own_samples_against_the_test_split(finished):
    test = mmjax.load_data("moons", "test").examples
    reference = test[np.random.RandomState(1).permutation(len(test))[:1000]].astype(float)
    for row in results_of(finished)["rows"]:
        samples = np.load(finished / row["samples"])["samples"]
        assert (samples.shape, samples.dtype) == ((256, 2), np.float32)
        moments = samples.mean(0), reference.mean(0), np.cov(samples.T), np.cov(reference.T)
        expected = ot.gaussian.bures_wasserstein_distance(*moments) ** 2
        assert row["metrics"]["fd"] == pytest.approx(expected, rel=1e-4)
        assert row["seconds"] > 0


def test_each_corrected_row_stands_beside_the_best_plain_one_that_it_could_buy(finished):
    rows = {row["name"]: row for row in results_of(finished)["rows"]}
    corrected = [row for row in rows.values() if row["corrector"]]
    assert {row["corrector"] for row in corrected} == {"score", "classifier"}
    for row in corrected:
        assert row["nfe"] == {"score": 11, "classifier": 12}[row["corrector"]]
        baselines = [r for r in rows.values() if not r["corrector"] and r["cost"] <= row["cost"]]
        assert max(baseline["cost"] for baseline in baselines) == int(row["cost"])
        assert rows[row["baseline"]]["metrics"]["fd"] == min(r["metrics"]["fd"] for r in baselines)


def test_plain_baselines_fill_each_budget():
    settings = mmjax.default_config().evaluation
    settings.solvers = ("heun", "rk4", "dopri5")
    every = [("heun", 1), ("heun", 2), ("heun", 3), ("rk4", 1), ("dopri5", 1)]
    assert [(s.solver, s.steps) for s in uniform_samplers(settings, [2, 7.9], 1)] == every
    settings.every_step_count = False
    assert [(s.solver, s.steps) for s in uniform_samplers(settings, [2, 7.9], 1)] == every[
        :1
    ] + every[2:]


def test_a_loaded_sampler_is_the_one_that_was_measured(workdir):
    results = results_of(workdir)
    for row in results["rows"]:
        sampler = mmjax.load(workdir, row=row["name"])
        samples = sampler(jax.random.key(derive_seed(0, "evaluation")), 10)
        expected = np.load(workdir / row["samples"])["samples"][:10]
        np.testing.assert_allclose(samples, expected, atol=1e-5)
        assert sampler.cost == pytest.approx(row["cost"], abs=1e-3)


def test_a_runs_correctors_never_multiply_in_bfloat16(finished):
    (correction,) = mmjax.load(finished, row="eulerx10+cifar10_classifier_1").corrections
    with jax.default_matmul_precision("bfloat16"):
        program = str(jax.make_jaxpr(correction.corrector)(0.5, np.zeros((1, 2))))
    assert program.count("precision=(Precision.HIGH,") == program.count("dot_general") > 0


def test_a_second_run_does_no_work_even_without_marginals_or_with_unused_settings(workdir):
    for marginals in workdir.glob("stages/*ward-*"):
        shutil.rmtree(marginals)
    config, before = tiny_config(), results_of(workdir)
    config.batch_size, config.flow.checkpoint_every = 100, 7
    config.flow.sinkhorn_epsilon, config.score.net.fold = 0.5, 8
    assert kinds_added(workdir, config) == set()
    assert results_of(workdir)["rows"] == before["rows"]


@pytest.mark.slow
def test_a_changed_setting_redoes_what_depends_on_it_and_destroys_nothing(workdir):
    config, before = tiny_config(), results_of(workdir)
    config.score.sigma *= 2
    assert kinds_added(workdir, config) == {"score", "tuning", "samples", "metrics"}
    assert before in [results_of(folder) for folder in workdir.glob("stages/results-*")]


@pytest.mark.slow
def test_tuning_never_sees_the_test_split_and_changed_data_is_noticed(tmp_path):
    config = tiny_config()
    config.data.source, config.correctors = str(tmp_path / "data.npz"), ("score",)
    config.schedule.presets = ()
    rows = mmjax.load_data("moons").examples
    runs = []
    for train, test in [
        (rows[:500], rows[-99:]),
        (rows[:500], 3 * rows[-99:]),
        (rows[1:501], rows),
    ]:
        np.savez(config.data.source, x_train=train, x_test=test)
        runs.append(mmjax.run(config, tmp_path / "run"))
    first, other_test, other_train = runs
    assert (first["networks"], first["tuning"]) == (other_test["networks"], other_test["tuning"])
    assert other_test["rows"][0]["metrics"]["fd"] > 3 * first["rows"][0]["metrics"]["fd"]
    assert set(first["networks"].values()).isdisjoint(other_train["networks"].values())


def test_tuning_uses_other_noise_than_the_reported_rows(finished):
    train, validation = (
        Examples(Subset.whole(mmjax.load_data("moons", split)).at_most(5_000)[:])
        for split in ("train", "validation")
    )
    results, plain = results_of(finished), mmjax.load(finished, row="eulerx10")
    key = jax.random.key(derive_seed(derive_seed(0, "tuning"), "trials"))
    tuning_samples = np.asarray(plain(key, 256))
    reported_samples = np.load(finished / results["rows"][0]["samples"])["samples"]
    expected = Evaluator(train, validation, None, 256).distance("fd", Examples(tuning_samples))
    assert results["tuning"]["plain_score"] == pytest.approx(expected, rel=1e-3)
    assert not np.isin(reported_samples, tuning_samples).any()


def test_a_plain_solver_is_chosen_where_it_beats_every_correction(tmp_path):
    config = tiny_config()
    config.flow.update(coupling="independent", train_steps=200, checkpoint_every=200)
    config.sampler.steps, config.correctors, config.score.at_steps = 2, ("score",), (2,)
    config.schedule.presets, config.evaluation.solvers = (), ("midpoint",)
    results = mmjax.run(config, tmp_path)
    assert results["chosen"] == "midpointx1"
    assert results["tuning"]["chosen_score"] < results["tuning"]["plain_score"] / 2
    assert mmjax.load(tmp_path).solver == "midpoint"


def test_a_workdir_in_use_or_with_someone_elses_results_is_refused(tmp_path):
    with claim(tmp_path / "busy"), pytest.raises(UserError, match="Another run"):
        mmjax.run(tiny_config(), tmp_path / "busy")
    with pytest.raises(UserError, match="Choose another workdir"):
        mmjax.run("moons:smoke", tmp_path / "lr=[1]")
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(UserError, match="did not write"):
        mmjax.run(tiny_config(), tmp_path)
    assert (tmp_path / "results.json").read_text() == "mine"


@pytest.mark.slow
def test_one_channel_24x40_images_run_from_a_folder_to_a_report_and_back(tmp_path):
    folder = tmp_path / "<b>&photos"
    folder.mkdir()
    for n, image in enumerate(np.random.default_rng(0).integers(0, 99, (40, 24, 40), np.uint8)):
        Image.fromarray(image).save(folder / f"{n}.png")
    config = mmjax.load_config("fashion_score:smoke")
    config.data.update(source=str(folder), flip=True)
    config.sampler.update(solver="euler", steps=5)
    config.flow.train_steps = config.score.train_steps = 3
    config.score.at_steps = (0, 5)
    config.schedule.update(presets=("imagenet64_score_2",), max_corrections=0)
    config.evaluation.update(count=32, solvers=())
    config.diagnosis.count = 8
    results = mmjax.run(config, tmp_path / "run")

    plain, corrected = (
        np.load(tmp_path / "run" / r["samples"])["samples"] for r in results["rows"]
    )
    assert (corrected.shape, corrected.dtype) == ((32, 24, 40, 1), np.uint8)
    assert (plain != corrected).any()
    metrics = results["rows"][1]["metrics"]
    assert np.isfinite(list(metrics.values())).all()
    assert min(metrics[name] for name in ("fd", "kid", "swd")) > 0
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;&amp;photos" in page
    assert "<b>" not in page
    assert page.count("src=") == page.count('src="data:image/png') == 14

    for out in ("pngs", "samples.npz"):
        mmjax.generate(tmp_path / "run", tmp_path / out, count=12)
    pngs, archive = (mmjax.load_data(tmp_path / out).examples for out in ("pngs", "samples.npz"))
    np.testing.assert_array_equal(pngs, archive, strict=True)
