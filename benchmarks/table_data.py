"""The tables of benchmarks/tables.py: real ones that packages ship, and a synthetic one."""

from collections.abc import Callable

import numpy as np
import pandas as pd
import plotnine.data
from statsmodels import datasets


def patients(count: int = 20_000) -> pd.DataFrame:
    """Whole numbers, a flag, text, a bounded share, a spike at 0, a heavy tail and empty cells."""
    random = np.random.default_rng(0)
    age = np.rint(18 + 72 * random.beta(2, 2.5, count))
    smokes = random.random(count) < 0.4 - age / 300
    risk = (age - 50) / 20 + smokes + random.normal(size=count)
    wards = np.array(["general", "surgery", "cardiology", "oncology"])
    ward = np.argmax(np.outer(risk, [-0.5, 0, 0.7, 0.4]) + random.gumbel(size=(count, 4)), axis=1)
    visits = random.poisson(np.exp(0.3 + 0.4 * risk))
    cost = visits * np.exp(5 + 0.4 * ward + 0.5 * random.standard_t(5, count))
    bmi = np.round(26 + 1.5 * risk + random.normal(0, 3.5, count), 1)
    return pd.DataFrame(
        {
            "age": age,
            "smokes": smokes.astype(int),
            "ward": wards[ward],
            "visits": visits,
            "cost": cost.round(2),
            "adherence": random.beta(4, np.exp(0.3 * risk)).round(3),
            "bmi": np.where(random.random(count) < 0.05 + 0.2 * (visits == 0), np.nan, bmi),
        }
    )


TABLES: dict[str, Callable[[], pd.DataFrame]] = {
    "patients": patients,
    "fair": lambda: datasets.fair.load_pandas().data,
    "randhie": lambda: datasets.randhie.load_pandas().data,
    "diamonds": lambda: plotnine.data.diamonds,
}
