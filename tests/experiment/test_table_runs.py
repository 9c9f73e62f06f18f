"""Tables, from the file to samples of the same form."""

import csv
import json

import numpy as np
import pytest

import mmjax
from mmjax import UserError
from mmjax.data.sources import read_source
from mmjax.data.splits import split_source
from mmjax.main import main
from tests.helpers import ROOT
from tests.test_docs import python_examples

WARDS = ["=cmd()", "heart, left", "$x^$ <b>"]


def write_patients(path, count=600, seed=0):
    """The ward decides whether there is a cost. Some doses are missing."""
    random = np.random.default_rng(seed)
    with path.open("w") as file:
        table = csv.writer(file)
        table.writerow(["age", "ward", "cost", "dose", "outcome"])
        for ward in random.integers(3, size=count):
            cost = round(random.lognormal(5), 2) * (ward > 0)
            dose = random.choice(["", "2.5", "10"])
            table.writerow([random.integers(18, 90), WARDS[ward], cost, dose, "ab"[ward % 2]])
    return path


def custom(source, steps=400, **data):
    config = mmjax.load_config("custom:smoke")
    config.data.update(source=str(source), **data)
    config.flow.update(train_steps=steps, batch_size=64, learning_rate=0.01)
    config.flow.net.width, config.evaluation.solvers = 32, ()
    config.improve.budget = config.diagnosis.count = 0
    return config


def read_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
@pytest.mark.parametrize("conditional", [False, True])
def test_samples_have_the_tables_form_and_their_class(tmp_path, conditional, monkeypatch):
    # The figures are drawn too, since a name could be taken for a formula.
    monkeypatch.undo()
    config = custom(table := write_patients(tmp_path / "t.csv"), label_column="outcome")
    config.flow.conditional, config.evaluation.count = conditional, 200
    (row,) = mmjax.run(config, run := tmp_path / "run")["rows"]
    assert row["metrics"]["valid"] == 1
    assert row["metrics"]["c2st"] < 0.65
    assert "Rank correlations" in (run / "report.html").read_text()

    mmjax.share(run, shared := tmp_path / "shared")
    mmjax.generate(shared, out := tmp_path / "out.csv", count=300)
    rows = read_rows(out)
    assert list(rows[0]) == ["age", "ward", "cost", "dose", "outcome"]
    assert {row["ward"] for row in rows} == {"'=cmd()", *WARDS[1:]}
    assert {row["dose"] for row in rows} == {"", "2.5", "10"}
    assert all(row["age"].isdigit() and len(row["cost"].partition(".")[2]) <= 2 for row in rows)
    assert np.mean([(row["ward"] == WARDS[1]) == (row["outcome"] == "b") for row in rows]) > 0.9
    assert np.mean([(row["ward"] == "'=cmd()") == (row["cost"] == "0") for row in rows]) > 0.85

    mmjax.generate(shared, archive := tmp_path / "out.npz", count=300)
    if conditional:
        assert np.load(archive)["labels"].tolist() == [row["outcome"] for row in rows]
    options = {"id_columns": ["outcome"]}
    assert mmjax.compare(archive, table, **options) == mmjax.compare(out, table, **options)
    assert mmjax.invert_data(run, table, tmp_path / "noise.npz")["round_trip_rms"] < 0.05
    (other := tmp_path / "other.csv").write_text(table.read_text().replace("heart", "lung"))
    with pytest.raises(UserError, match=r"the ward of row \d+ is none of"):
        mmjax.invert_data(run, other, tmp_path / "other.npz")
    config.flow.pretrained = str(run)
    assert mmjax.run(config, tmp_path / "again")["rows"][0]["metrics"]["valid"] == 1
    with pytest.raises(UserError, match="transform_columns=false"):
        mmjax.invert_data(run, table, tmp_path / "nats.npz", trace="exact")


@pytest.mark.slow
def test_the_manuals_posterior_is_the_truncated_normal_one(tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.chdir(tmp_path)
    small = "config.flow.train_steps, config.improve.count = 800, 1_000; config.flow.net.width = 32"
    small += '; config.improve.solvers = ("ab2",); config.evaluation.count = 200'
    (example,), names = python_examples(ROOT / "docs/tables.md"), {}
    exec(example.replace("mmjax.run(", f"{small}\nmmjax.run("), names)
    a, b = names["a"], names["b"]
    half_normal = 0.1 * np.sqrt(2 / np.pi), 0.1 * np.sqrt(1 - 2 / np.pi)
    expected = [0.5, 0.1, *half_normal]
    np.testing.assert_allclose([a.mean(), a.std(), b.mean(), b.std()], expected, atol=0.02)
    assert b.min() > 0

    mmjax.share("runs/posterior", "shared")
    (tmp_path / "seen.csv").write_text("note;y;x\nmean;0,2;0,25\nhigh;0,9;0,75\nfar;7;0\n")
    flags = ["generate", "--workdir=shared", "--out=out.csv", "--overwrite"]
    assert main([*flags, "--given=seen.csv", "--count=200"]) == 0
    samples = mmjax.load_data("out.csv").examples.reshape(3, 200, 4)
    np.testing.assert_allclose(samples[:, 0, 2:], [[0.25, 0.2], [0.75, 0.9], [0, 7]])
    np.testing.assert_allclose(samples[:2, :, 0].mean(axis=1), [0.25, 0.75], atol=0.04)
    assert "In 1 of 3 rows, y is beyond" in caplog.text
    assert main([*flags, "--observation", "Y=0", "x=0.5", "--count=2000"]) == 0
    assert (tmp_path / "out.csv").read_bytes() == (tmp_path / "posterior.csv").read_bytes()
    for more, message in [
        ([], "conditioned on x, y"),
        (["--observation", "x=1"], "one value for each of x, y"),
        (["--observation", "x=1", "y="], "has no y"),
        (["--observation", "x=1", "y=high"], "'high' in column 'y'"),
    ]:
        assert main([*flags, *more]) == 1
        assert message in capsys.readouterr().err


@pytest.mark.slow
def test_a_condition_may_be_a_category(tmp_path):
    config = custom(write_patients(tmp_path / "t.csv"), condition_columns=("ward",))
    mmjax.run(config, run := tmp_path / "run")
    mmjax.generate(run, out := tmp_path / "out.csv", given={"ward": WARDS[1]}, count=100)
    assert [(row["ward"], row["outcome"]) for row in read_rows(out)].count((WARDS[1], "b")) > 95
    with pytest.raises(UserError, match="ward of row 1 is none of"):
        mmjax.generate(run, tmp_path / "other.csv", given={"ward": "lung"})


@pytest.mark.slow
def test_a_small_table_is_not_memorised(tmp_path):
    np.save(source := tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(120, 8)))
    train, _, test = (part[:] for part in split_source(read_source(source), 0.2))

    def nearness(validate_every):
        config = custom(source, steps=2_000)
        config.flow.validate_every, config.flow.net.width, config.flow.net.depth = (
            validate_every,
            128,
            2,
        )
        mmjax.run(config, run := tmp_path / str(validate_every))
        mmjax.generate(run, run / "x.npz")
        sides = np.load(run / "x.npz")["samples"], test
        ours, real = (np.linalg.norm(x[:, None] - train, axis=2).min(axis=1).mean() for x in sides)
        return ours / real

    assert nearness(0) > 0.85
    assert nearness(10**6) < 0.6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.log1p": True}, "text in .*t.csv needs .*transform_columns"),
        ({"data.condition_columns": ("weight",)}, "Unknown column 'weight'. Choose from: age"),
        ({"data.condition_columns": ("age",), "flow.coupling": "exact"}, "flow.coupling"),
        ({"data.condition_columns": ("age",), "correctors": ("score",)}, "improve.correctors"),
        ({"data.condition_columns": ("age",), "flow.conditional": True}, "flow.conditional"),
    ],
)
def test_settings_that_cannot_model_the_table_are_refused(tmp_path, settings, message):
    config = custom(write_patients(tmp_path / "t.csv", 200))
    config.update_from_flattened_dict(settings)
    with pytest.raises(UserError, match=message):
        mmjax.run(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_compare_tells_rows_of_another_form_from_real_ones(tmp_path, capsys):
    real, same = (write_patients(tmp_path / f"{seed}.csv", 200, seed) for seed in (0, 1))
    (wrong := tmp_path / "wrong.csv").write_text(same.read_text().replace(",2.5,", ",2.51,"))
    assert mmjax.compare(same, real)["c2st"] < 0.58
    (other := tmp_path / "other.csv").write_text(same.read_text().replace(",a\n", ",c\n"))
    assert mmjax.compare(other, real)["fd"] > mmjax.compare(same, real)["fd"] + 1
    assert main(["compare", str(wrong), str(real)]) == 0
    assert json.loads(capsys.readouterr().out)["c2st"] > 0.6
