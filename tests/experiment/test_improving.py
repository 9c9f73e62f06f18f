import jax
import numpy as np
import pytest

import mmjax
from mmjax.randomness import derive_seed
from tests.helpers import tiny_config


@pytest.mark.slow
def test_a_budget_adds_the_improved_sampler_and_its_plain_rival_to_a_run(workdir):
    config = tiny_config()
    config.correctors, config.schedule.presets, config.diagnosis.count = (), (), 16
    config.improve.update(budget=40.0, count=2_560, solvers=("ab2",))
    results = mmjax.run(config, workdir)
    rows = {row["name"]: row for row in results["rows"]}
    row = rows[results["chosen"]]
    assert row["name"].endswith("+improved")
    assert row["metrics"]["swd"] < rows[row["baseline"]]["metrics"]["swd"]
    assert results["improve"]["summary"] in (workdir / "report.html").read_text()

    sampler = mmjax.load(workdir)
    assert row["cost"] == pytest.approx(sampler.cost, abs=1e-3)
    assert sampler.cost <= 40
    samples = sampler(jax.random.key(derive_seed(0, "evaluation")), 256)
    np.testing.assert_allclose(samples, np.load(workdir / row["samples"])["samples"], atol=1e-4)


@pytest.mark.slow
def test_a_tuned_sampler_that_beats_improves_is_chosen_after_the_check(workdir):
    config = tiny_config()
    config.improve.update(budget=1.0, count=256, solvers=("euler",))
    results = mmjax.run(config, workdir)
    fds = {row["name"]: row["metrics"]["fd"] for row in results["rows"]}
    assert fds[results["chosen"]] < fds["eulerx1"] / 2
    assert 0.5 < results["check"]["plain"]["c2st"] <= 1
    assert results["check"]["summary"] in (workdir / "report.html").read_text()


@pytest.mark.slow
def test_a_runs_fitted_solver_is_reported_and_opens_with_its_weights(workdir):
    config = tiny_config()
    config.correctors, config.schedule.presets = (), ()
    config.improve.update(budget=1.9, count=2_560, solvers=("euler",), fit_solver=True)
    # It doesn't fit in the budget, which leaves only the fitted solver.
    config.improve.correctors = ("denoiser",)
    results = mmjax.run(config, workdir)
    rows = {row["name"]: row for row in results["rows"]}
    row = rows[results["chosen"]]
    assert row["metrics"]["fd"] < rows[row["baseline"]]["metrics"]["fd"] / 2
    assert "fitted times and weights" in (workdir / "report.html").read_text()
    samples = mmjax.load(workdir)(jax.random.key(derive_seed(0, "evaluation")), 256)
    np.testing.assert_allclose(samples, np.load(workdir / row["samples"])["samples"], atol=1e-4)
