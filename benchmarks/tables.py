"""The config `custom` on tables, beside a Gaussian copula and ForestDiffusion.

    pip install plotnine statsmodels ForestDiffusion
    python benchmarks/tables.py fair randhie diamonds

Each method gets the same file of --rows rows. Its samples are scored against other rows of the
table. The workdir keeps each method's samples and time, so delete those to measure one anew.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm, rankdata
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors
from table_data import TABLES
from tabulate import tabulate

from mmjax.data.columns import Table
from mmjax.data.dataset import Source
from mmjax.data.sources import read_source
from mmjax.data.splits import split_source

SAMPLES = 4_000


def ours(file: Path, data: Source, out: Path) -> None:
    workdir = f"--workdir={out.with_suffix('')}"
    for arguments in (
        ["--config=custom", f"--config.data.source={file}", workdir],
        ["generate", workdir, f"--count={SAMPLES}", f"--out={out}", "--overwrite"],
    ):
        subprocess.run([sys.executable, "-m", "mmjax.main", *arguments], check=True)


def copula(file: Path, data: Source, out: Path) -> None:
    """Its marginals are the empirical ones, which keep every column's values valid."""
    rows, random = np.nan_to_num(data.train.examples, nan=-np.inf), np.random.default_rng(0)
    scores = norm.ppf((rankdata(rows, axis=0) - 0.5) / len(rows))
    drawn = random.multivariate_normal(np.zeros(rows.shape[1]), np.corrcoef(scores.T), SAMPLES)
    ranks = (norm.cdf(drawn) * len(rows)).astype(int)
    samples = np.take_along_axis(np.sort(rows, axis=0), ranks, axis=0)
    write(np.where(np.isinf(samples), np.nan, samples), data, out)


def forest(file: Path, data: Source, out: Path) -> None:
    """With its defaults. It is told the columns' types, and its samples are rounded as ours are."""
    from ForestDiffusion import ForestDiffusionModel

    rows = data.train.examples
    text = [n for n, names in enumerate(data.categories) if len(names) > 2]
    whole = [n for n, cells in enumerate(rows.T) if n not in text and not np.nansum(cells % 1)]
    options = {"cat_indexes": text, "int_indexes": whole, "n_jobs": os.process_cpu_count()}
    samples = ForestDiffusionModel(rows.astype(float), **options).generate(SAMPLES)
    table = Table.fit(rows, data.categories)
    write(table.decode(table.encode(samples, table.generated), table.generated), data, out)


METHODS = {"mmjax": ours, "copula": copula, "forest": forest}


def write(rows: np.ndarray, data: Source, out: Path) -> None:
    frame = pd.DataFrame(rows, columns=data.columns)
    for column, names in zip(data.columns, data.categories, strict=False):
        if names:
            frame[column] = frame[column].map(dict(enumerate(names)))
    frame.to_csv(out, index=False)


def scores(samples: np.ndarray, others: np.ndarray, data: Source, seen: np.ndarray) -> list[float]:
    """Returns the C2ST, the share of valid rows, and two measures of copying the rows `seen`.

    The first is the share of samples that are nearer to those rows than to as many others. The
    second is the samples' mean distance to the nearest of them, over that of other real rows.
    """
    trees = HistGradientBoostingClassifier(early_stopping=False, random_state=0)
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    both, is_real = np.vstack([samples, others]), np.repeat([0, 1], [len(samples), len(others)])
    table = Table.fit(data.train.examples, data.categories)

    def distances(rows: np.ndarray, to: np.ndarray) -> np.ndarray:
        search = NearestNeighbors(n_neighbors=1).fit(table.encode(to, table.generated))
        return search.kneighbors(table.encode(rows, table.generated))[0]

    near, far = distances(samples, seen), distances(samples, others[: len(seen)])
    copying = (1 + np.sign(far - near).mean()) / 2, near.mean() / distances(others, seen).mean()
    valid = table.allows(samples).all(axis=1).mean()
    return [cross_val_score(trees, both, is_real, cv=folds).mean(), valid, *copying]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rows", type=int, default=1_000)
    parser.add_argument("--workdir", type=Path, default=Path("runs/tables"))
    flags, lines = parser.parse_args(), []
    for name in flags.tables:
        (folder := flags.workdir / f"{name}-{flags.rows}").mkdir(parents=True, exist_ok=True)
        frame = TABLES[name]().sample(frac=1, random_state=0)
        frame[: flags.rows].to_csv(file := folder / "table.csv", index=False)
        frame[flags.rows :][:SAMPLES].to_csv(folder / "others.csv", index=False)
        data = read_source(file)
        like = {"columns": data.columns, "categories": data.categories}
        others = read_source(folder / "others.csv", **like).train.examples
        for method in flags.methods:
            out, timing = folder / f"{method}.csv", folder / f"{method}.json"
            if not timing.exists():
                started = time.perf_counter()
                METHODS[method](file, data, out)
                timing.write_text(json.dumps(time.perf_counter() - started))
            samples = read_source(out, **like).train.examples[: len(others)]
            # `custom` holds out a test and a validation split.
            seen = split_source(data, 0.2).train[:] if method == "mmjax" else data.train.examples
            found = scores(samples, others, data, seen)
            lines.append([name, method, *found, json.loads(timing.read_text())])
    headers = ["Table", "Method", "C2ST", "Valid rows", "Nearer to training", "Distance", "Seconds"]
    print(tabulate(lines, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
