import re

import jax
import numpy as np
import pytest

import mmjax
from tests.helpers import ROOT, tiny_config


def python_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.slow
def test_the_library_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(python_examples("docs/library.md")), names)
    assert names["backward"].shape == (11, 64, 2)
    assert np.load("samples.npz")["samples"].shape == (1000, 2)


def test_improve_uses_a_solver_a_corrector_and_a_model_family_from_outside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = {"trapezoid": mmjax.SOLVERS, "spread": mmjax.CORRECTORS, "toy": mmjax.MODEL_FAMILIES}
    for name, table in tables.items():
        monkeypatch.setitem(table, name, None)
    names, examples = {}, python_examples("docs/extending.md")
    assert max(len(example.splitlines()) for example in examples) <= 40
    exec("\n".join(examples), names)
    sampler, key = mmjax.load("sampler.safetensors", names["flow"]), jax.random.key(1)
    assert (sampler.solver, list(sampler.correctors)) == ("trapezoid", ["spread"])
    np.testing.assert_allclose(sampler(key, 2_000).std(axis=0), [0.5, 2], rtol=0.15)

    config = tiny_config()
    config.flow.pretrained, config.sampler.solver = "model.toy.npz", "trapezoid"
    config.correctors, config.schedule.presets, config.schedule.search = ("spread",), (), "whole"
    assert mmjax.run(config, "run")["chosen"] == "trapezoidx10+spread_whole10"
    x = mmjax.load("run", names["flow"])(key, 2_000)
    np.testing.assert_allclose(x.std(axis=0), mmjax.load_data("moons").examples.std(0), rtol=0.1)

    del mmjax.CORRECTORS["spread"]
    with pytest.raises(mmjax.UserError, match=r"uses 'spread'. Add that to mmjax.CORRECTORS"):
        mmjax.load("sampler.safetensors", names["flow"])
    with pytest.raises(mmjax.UserError, match="Unknown corrector 'spread'"):
        mmjax.load("run", names["flow"])
    mmjax.CORRECTORS["spread"] = None


def test_the_flow_examples_run():
    names = {}
    exec(*python_examples("docs/flows.md"), names)
    again = mmjax.sample(names["guided"], names["x0"], steps=10, cond=names["labels"])
    np.testing.assert_allclose(again, names["x1"], atol=1e-3)


@pytest.mark.slow
def test_the_sliced_flow_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(*python_examples("docs/sliced.md"), names)
    np.testing.assert_array_equal(names["x"], names["flow"].sample(names["key"], 64))


def test_the_data_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(*python_examples("docs/data.md"), names)
    assert names["examples"].tolist() == [[1.5, 1200], [0.25, 30]]
    assert names["labels"].tolist() == ["B", "T"]


def test_no_link_is_broken():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (page, file, anchor)


def test_the_example_config_loads(tmp_path):
    (tmp_path / "mine.py").write_text(*python_examples("docs/configuration.md"))
    assert mmjax.load_config(tmp_path / "mine.py").flow.train_steps == 20_000


@pytest.mark.slow
@pytest.mark.parametrize("library", ["linen", "nnx", "equinox"])
def test_a_model_of_each_library_is_improved_saved_and_loaded(library, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if library == "nnx":
        try:
            import flax.nnx  # noqa: F401
        except (ImportError, AttributeError) as error:
            pytest.skip(f"This flax's NNX doesn't import with this jax: {error}")
    *models, call = python_examples("docs/improve.md")
    (model,) = (example for example in models if library in example)
    names = {}
    exec(model + call, names)
    findings = names["sampler"].findings
    assert findings.corrected.fd < findings.plain.fd / 4
    assert names["x"].shape == (64, 2)
