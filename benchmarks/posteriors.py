"""Simulation-based inference: `custom`'s sampler beside 100 Euler steps of the same flow.

    python benchmarks/posteriors.py two_moons gaussian_linear

The tasks are those of Lueckmann et al. (2021), whose posteriors are known.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score
from tabulate import tabulate

import mmjax

SIMULATIONS, OBSERVATIONS, SAMPLES = 10_000, 10, 1_000
# For coverage: the observations, the samples of each, and the central intervals' levels.
COVERED, EACH, LEVELS = 400, 100, (0.5, 0.9)
ROTATION = np.array([[1, 1], [-1, 1]]) / np.sqrt(2)

type Random = np.random.Generator


class Task(NamedTuple):
    """`simulate` draws parameters and their observations, and `posterior` is exact."""

    simulate: Callable[[Random, int], tuple[np.ndarray, np.ndarray]]
    posterior: Callable[[Random, np.ndarray], np.ndarray]


def crescent(random: Random, count: int) -> np.ndarray:
    angle, radius = random.uniform(-np.pi / 2, np.pi / 2, count), random.normal(0.1, 0.01, count)
    return np.column_stack([radius * np.cos(angle) + 0.25, radius * np.sin(angle)])


def simulate_moons(random: Random, count: int) -> tuple[np.ndarray, np.ndarray]:
    theta = random.uniform(-1, 1, (count, 2))
    along, across = ROTATION @ theta.T
    return theta, crescent(random, count) + np.column_stack([-np.abs(along), across])


def moons_posterior(random: Random, x: np.ndarray) -> np.ndarray:
    folded, across = (x - crescent(random, 200 * SAMPLES)).T
    theta = np.column_stack([folded * random.choice([-1, 1], len(folded)), across]) @ ROTATION
    return theta[(folded <= 0) & (np.abs(theta) <= 1).all(axis=1)][:SAMPLES]


def simulate_gaussian(random: Random, count: int) -> tuple[np.ndarray, np.ndarray]:
    theta = random.normal(0, np.sqrt(0.1), (count, 10))
    return theta, random.normal(theta, np.sqrt(0.1))


def gaussian_posterior(random: Random, x: np.ndarray) -> np.ndarray:
    return random.normal(x / 2, np.sqrt(0.05), (SAMPLES, len(x)))


TASKS = {
    "two_moons": Task(simulate_moons, moons_posterior),
    "gaussian_linear": Task(simulate_gaussian, gaussian_posterior),
}


def save(path: Path, **arrays: np.ndarray) -> list[str]:
    names = [f"{name}{n + 1}" for name, array in arrays.items() for n in range(array.shape[1])]
    rows = np.hstack(list(arrays.values()))
    np.savetxt(path, rows, "%.6f", ",", header=",".join(names), comments="")
    return names


def measure(task: Task, folder: Path, seed: int) -> list[list[object]]:
    random = np.random.default_rng(seed)
    theta, x = task.simulate(random, SIMULATIONS)
    config, size = mmjax.load_config("custom"), theta.shape[1]
    names = save(source := folder / "simulations.csv", theta=theta, x=x)
    config.data.update(source=str(source), condition_columns=tuple(names[size:]))
    config.evaluation.update(solvers=("euler",), plain_budgets=(100,), every_step_count=False)
    chosen = mmjax.run(config, folder / "run")["chosen"]
    theta, x = task.simulate(random, COVERED)
    exact = [task.posterior(random, each) for each in x[:OBSERVATIONS]]

    def draw(row: str, observations: np.ndarray, count: int) -> np.ndarray:
        save(given := folder / "observations.csv", x=observations)
        options = {"row": row, "given": given, "count": count, "overwrite": True}
        mmjax.generate(folder / "run", out := folder / "samples.npz", **options)
        return np.load(out)["samples"][:, :size].reshape(len(observations), count, size)

    def c2st(samples: np.ndarray, real: np.ndarray) -> float:
        is_real = np.repeat([0, 1], SAMPLES)
        trees = HistGradientBoostingClassifier(max_iter=50, random_state=0)
        return cross_val_score(trees, np.vstack([samples, real]), is_real).mean()

    lines = []
    for row in (chosen, "eulerx100"):
        accuracy = np.mean(list(map(c2st, draw(row, x[:OBSERVATIONS], SAMPLES), exact)))
        ranks = (np.sum(draw(row, x, EACH) < theta[:, None], axis=1) + 0.5) / (EACH + 1)
        lines.append([row, accuracy, *(np.mean(abs(ranks - 0.5) < p / 2) for p in LEVELS)])
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workdir", type=Path, default=Path("runs/posteriors"))
    flags, lines = parser.parse_args(), []
    for name in flags.tasks:
        (folder := flags.workdir / f"{name}-{flags.seed}").mkdir(parents=True, exist_ok=True)
        lines += [[name, *line] for line in measure(TASKS[name], folder, flags.seed)]
    headers = ["Task", "Sampler", "C2ST", *(f"Coverage of {level:.0%}" for level in LEVELS)]
    print(tabulate(lines, headers, "github", floatfmt=".3f"))


if __name__ == "__main__":
    main()
