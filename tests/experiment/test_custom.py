"""Users' own data, from the file to the samples."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import mmjax
from mmjax.data.dataset import Dataset, Source
from mmjax.data.splits import split_source
from mmjax.experiment.autoconfig import autoconfigure
from mmjax.main import main

NAMES = ["=HYPERLINK(1)", "<script>alert(1)</script>"]


def cells(count, rare_share, seed):
    random = np.random.default_rng(seed)
    rare = np.arange(count) < rare_share * count
    return np.exp(random.normal(6 + 3 * rare[:, None] * [1, 0], 0.3, (count, 2))), rare


@pytest.mark.slow
def test_a_table_comes_back_in_its_units_with_its_names_as_text(tmp_path, capsys):
    values, rare = cells(400, 0.3, 0)
    with (table := tmp_path / "<i>cells.csv").open("w") as file:
        rows = ([f"c{n}", *values[n], "rare" if rare[n] else "usual"] for n in range(400))
        csv.writer(file).writerows([["Cell (id)", *NAMES, "type"], *rows])
    workdir, out = f"--workdir={tmp_path / 'run'}", tmp_path / "out.csv"
    settings = {"data.source": table, "data.id_columns": "Cell (id)", "data.label_column": "type"}
    settings |= {"data.log1p": True, "flow.conditional": True, "flow.train_steps": 400}
    settings |= {"improve.budget": 0, "diagnosis.count": 0, "flow.learning_rate": 0.01}
    flags = (f"--config.{key}={value}" for key, value in settings.items())
    assert main(["--config=custom:smoke", workdir, *flags]) == 0
    assert "Recall" in capsys.readouterr().out
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;i&gt;cells" in page
    assert "<script" not in page
    assert "<i>" not in page

    assert main(["generate", workdir, "--label=rare", f"--out={out}"]) == 0
    assert out.read_text().splitlines()[0] == f"'{NAMES[0]},{NAMES[1]},type"
    examples, labels = mmjax.load_data(out, label_column="type")
    assert set(labels) == {"rare"}
    medians = np.median(examples, axis=0)
    np.testing.assert_allclose(medians, np.exp([9, 6]), rtol=0.25)
    mmjax.generate(tmp_path / "run", tmp_path / "out.npz", count=2)
    assert np.load(tmp_path / "out.npz")["columns"].tolist() == NAMES

    capsys.readouterr()
    assert main(["compare", str(out), str(table), "--id-columns", "Cell (id)", "type"]) == 0
    assert 0.2 < json.loads(capsys.readouterr().out)["recall"] < 0.4


def test_a_lost_rare_population_shows_in_recall(tmp_path):
    for name, share, seed in [("real", 0.04, 0), ("whole", 0.04, 1), ("lost", 0, 1)]:
        np.save(tmp_path / name, np.log(cells(2_000, share, seed)[0]))
    whole, lost = (
        mmjax.compare(tmp_path / f"{n}.npy", tmp_path / "real.npy") for n in ("whole", "lost")
    )
    assert whole["recall"] - lost["recall"] == pytest.approx(0.04, abs=0.015)


@pytest.mark.parametrize(
    ("shape", "count", "expected"),
    [
        ((30,), 200, ("mlp", 128, 1, 8)),
        ((8, 8, 1), 200, ("mlp", 128, 1, 8)),
        ((23, 17, 3), 40, ("unet", 64, 3, 0)),
        ((24, 40, 1), 200, ("unet", 64, 5, 8)),
        ((64, 64, 3), 200, ("unet", 64, 4, 8)),
    ],
)
def test_the_network_suits_the_data_and_keeps_what_the_user_set(shape, count, expected):
    config = mmjax.load_config("custom")
    config.flow.net.depth = 7
    autoconfigure(config, split_source(Source(Dataset(np.zeros((count, *shape))))))
    net = config.flow.net
    assert (net.kind, net.width, net.fold, config.improve.budget, net.depth) == (*expected, 7)


@pytest.mark.parametrize(("count", "batch_size"), [(150, 96), (5_000, 256)])
def test_a_tables_batch_fits_in_its_training_rows(count, batch_size):
    config, rows = mmjax.load_config("custom"), np.random.default_rng(0).random((count, 4))
    autoconfigure(config, split_source(Source(Dataset(rows)), 0.2))
    assert (config.flow.batch_size, config.flow.coupling) == (batch_size, "independent")


@pytest.mark.slow
def test_a_folders_class_is_asked_for_by_its_name(tmp_path):
    for n in range(60):
        (folder := tmp_path / "data" / ["2", "10"][n % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), [20, 220][n % 2] + n // 2).save(folder / f"{n}.png")
    config = mmjax.load_config("fashion_swf:classes,smoke")
    config.data.source, config.swf.directions = str(tmp_path / "data"), 100
    mmjax.run(config, tmp_path / "run")
    mmjax.generate(tmp_path / "run", tmp_path / "two.npz", count=20, label=2)
    assert np.median(np.load(tmp_path / "two.npz")["samples"]) < 60
    mmjax.generate(tmp_path / "run", tmp_path / "any.npz", count=20)
    drawn = np.load(tmp_path / "any.npz")
    assert np.mean((drawn["samples"].mean(axis=(1, 2, 3)) < 120) == drawn["labels"]) > 0.9
