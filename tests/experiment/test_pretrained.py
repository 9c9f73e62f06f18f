import json
import shutil
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

import mmjax
from mmjax import UserError
from mmjax.main import main
from mmjax.training import feature_classifier
from tests.helpers import MEAN, STD, gaussian_velocity, tiny_config

MODULE = """
from tests.helpers import gaussian_velocity

def flow():
    return lambda t, x: gaussian_velocity(t, x) * ({scale})

def wrong_shape():
    return lambda t, x: x[:, :1]

def a_number():
    return 3
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes mine.py in the current folder, as a user would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(scale=1):
        (tmp_path / "mine.py").write_text(MODULE.format(scale=scale))
        sys.modules.pop("mine", None)

    write()
    return write


def plain_config(flow, source):
    config = tiny_config()
    config.flow.pretrained, config.data.source = str(flow), str(source)
    config.correctors, config.schedule.presets = (), ()
    config.sampler.update(solver="midpoint", steps=8)
    config.evaluation.solvers = ()
    return config


@pytest.fixture
def own_config(write_module):
    np.save("rows.npy", np.random.default_rng(0).normal(MEAN, STD, (2_000, 2)))
    return plain_config("mine:flow", "rows.npy")


def test_a_users_own_flow_works_in_the_datas_units_and_is_known_by_its_outputs(
    own_config, write_module
):
    own_config.data.standardise = True
    first = mmjax.run(own_config, "run")
    assert first["rows"][0]["flow"] == "mine:flow"
    assert first["rows"][0]["metrics"]["fd"] < 0.02
    assert main(["generate", "--workdir=run", "--out=a.npz", "--flow=mine:flow"]) == 0
    assert np.load("a.npz")["samples"].mean() == pytest.approx(MEAN, abs=0.05)

    write_module(scale=1 + 1e-6)
    assert mmjax.run(own_config, "run")["rows"] == first["rows"]
    write_module(scale="1 + 0.01 * (t > 0.95)")
    with pytest.raises(UserError, match="no longer gives the outputs"):
        mmjax.load("run", "mine:flow")
    assert mmjax.run(own_config, "run")["networks"] != first["networks"]


@pytest.mark.parametrize(
    ("function", "message"),
    [("flw", "no attribute 'flw'"), ("a_number", "returned 3"), ("wrong_shape", r"shape, \(2,\)")],
)
def test_a_wrong_function_is_refused_before_the_run_starts(own_config, tmp_path, function, message):
    own_config.flow.pretrained = f"mine:{function}"
    with pytest.raises(UserError, match=message):
        mmjax.run(own_config, "run")
    assert not (tmp_path / "run").exists()


def test_a_workdir_never_chooses_code_and_takes_the_flow_from_the_user(
    own_config, tmp_path, capsys
):
    first = mmjax.run(own_config, "run")
    (tmp_path / "other.py").write_text("open('ran', 'w').close()")
    records = {path: path.read_text() for path in tmp_path.glob("run/**/*.json")}
    for path, text in records.items():
        path.write_text(text.replace("mine:flow", "other:flow"))
    commands = [
        "generate --workdir=run --out=a.npz",
        "invert rows.npy --workdir=run --out=b.npz --solver=euler --steps=1",
        "--workdir=run",
    ]
    for command in commands:
        assert main(command.split()) == 1
        assert "--flow=module:function" in capsys.readouterr().err
    own_config.flow.pretrained = "run"
    for opens in (mmjax.load, mmjax.load_flow, lambda _: mmjax.run(own_config, "second")):
        with pytest.raises(UserError, match="never chooses code"):
            opens("run")

    for command in commands:
        assert main([*command.split(), "--flow=mine:flow"]) == 0
    assert json.loads((tmp_path / "run/results.json").read_text())["rows"] == first["rows"]
    assert mmjax.load("run", gaussian_velocity)(jax.random.key(0), 3).shape == (3, 2)
    second = mmjax.run(own_config, "second", flow=gaussian_velocity)
    assert second["rows"][0]["metrics"] == first["rows"][0]["metrics"]
    assert not (tmp_path / "ran").exists()


def test_a_run_sees_that_the_weights_which_its_flow_closes_over_have_changed(own_config):
    weights = {"shift": 0.0}

    def velocity(t, x):
        return gaussian_velocity(t, x) + weights["shift"]

    first = mmjax.run(own_config, "run", flow=velocity)
    weights["shift"] = 1.0
    with pytest.raises(UserError, match="no longer gives the outputs"):
        mmjax.load("run", velocity)
    unchecked = mmjax.load("run", velocity, check_flow=False)
    assert unchecked(jax.random.key(0), 256).mean() > MEAN + 0.3
    second = mmjax.run(own_config, "run", flow=velocity)
    assert second["rows"][0]["metrics"]["fd"] > 10 * first["rows"][0]["metrics"]["fd"]


def test_a_flow_that_would_go_unused_is_refused(finished, tmp_path):
    with pytest.raises(UserError, match="flow of its own"):
        mmjax.load(finished, gaussian_velocity)
    with pytest.raises(UserError, match="makes its own flow"):
        mmjax.run(tiny_config(), tmp_path, flow=gaussian_velocity)


def test_a_stored_config_is_not_run_as_python(tmp_path):
    (tmp_path / "config.json").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(UserError, match=r"Give a \.py file"):
        mmjax.load_config(tmp_path / "config.json")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_run_corrects_another_runs_flow_in_its_units_and_then_holds_it(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    config = plain_config("", "moons")
    config.data.standardise = True
    trained = mmjax.run(config, first)
    config.flow.pretrained, config.data.standardise = str(first), False
    config.correctors, config.score.at_steps = ("score",), (8,)
    results = mmjax.run(config, second)
    assert results["units"] == trained["units"]
    assert results["rows"][0]["metrics"] == trained["rows"][0]["metrics"]
    assert results["rows"][0]["flow"] == "I-CFM"
    assert "Training the flow" not in (second / "report.html").read_text()

    x = np.ones((3, 2), np.float32)
    expected = mmjax.load_flow(first)(0.3, x)
    config.data.source = "digits"
    with pytest.raises(UserError, match=r"makes examples of shape \(2,\)"):
        mmjax.run(config, tmp_path / "third")
    shutil.rmtree(first)
    np.testing.assert_array_equal(mmjax.load_flow(second)(0.3, x), expected)
    assert mmjax.load(second)(jax.random.key(0), 3).shape == (3, 2)


@pytest.mark.slow
def test_other_features_measure_the_same_samples_again(tmp_path, monkeypatch):
    monkeypatch.setattr(
        feature_classifier, "TRAIN_CONFIG", replace(feature_classifier.TRAIN_CONFIG, train_steps=20)
    )
    config = plain_config("", "digits")
    (before,) = mmjax.run(config, tmp_path)["rows"]
    config.evaluation.features = "classifier"
    (after,) = mmjax.run(config, tmp_path)["rows"]
    assert after | {"metrics": None} == before | {"metrics": None}
    assert after["metrics"]["fd"] != before["metrics"]["fd"]
    protocol = json.loads((tmp_path / "results.json").read_text())["protocol"]
    assert protocol["weights"][:8] in (tmp_path / "report.html").read_text()


def test_a_smoke_variant_keeps_a_local_flow_and_drops_downloads(tmp_path):
    for flow, kept in [("mine:flow", True), (str(tmp_path), True), ("google/ddpm", False)]:
        (tmp_path / "config.py").write_text(
            "import mmjax\n"
            "def get_config():\n"
            "    config = mmjax.load_config('cifar_table1')\n"
            f"    config.flow.pretrained = {flow!r}\n"
            "    return config\n"
        )
        config = mmjax.load_config(f"{tmp_path}/config.py:smoke")
        assert (config.flow.pretrained, config.evaluation.features) == (flow * kept, "pixels")
