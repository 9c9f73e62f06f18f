"""`improve` beside every plain solver and cheap controls, in features that it never saw.

    python benchmarks/improve.py runs/fashion_score --dearer=20 --picture=improve.png

The workdir gives the flow and the data, and keeps the plain samples and the search. It is for
labelled images, and budgets from 4 up.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
from sklearn.neighbors import NearestNeighbors
from tabulate import tabulate

import mmjax
from mmjax.correctors.affine import fit_affine
from mmjax.data.dataset import Dataset, Subset
from mmjax.data.reading import reading_options
from mmjax.data.sources import read_source
from mmjax.data.splits import split_source
from mmjax.data.units import Units
from mmjax.experiment.features import load_features
from mmjax.experiment.metrics import ReferenceSet
from mmjax.experiment.report.images import mosaic
from mmjax.experiment.workdir import finished_results, stored_config
from mmjax.search.baselines import most_steps
from mmjax.solvers import FIXED_STEP, solver_names
from mmjax.solvers.grids import fit_grid
from mmjax.storage.samples import to_image
from mmjax.training.batching import sample_batches

SAMPLES, SCREENED, BATCH = 5_000, 1_000, 125


class Bench:
    def __init__(self, workdir: Path) -> None:
        self.workdir, data = workdir, stored_config(workdir).data
        self.splits = split_source(
            read_source(data.source, **reading_options(data)), data.validation_fraction
        )
        self.units = Units.fit(self.splits.train, standardise=False)
        self.velocity = mmjax.load_flow(workdir)
        self.data = self.units.encode(self.splits.train[:])
        features = load_features("classifier", "", self.splits.train, self.units)
        self.reference = ReferenceSet(self.splits.test, features)
        self.neighbours = NearestNeighbors(n_neighbors=1).fit(rows(self.data))
        self.folder = workdir / "benchmark" / finished_results(workdir)["networks"]["flow"]
        self.folder.mkdir(parents=True, exist_ok=True)

    def plain(self, solver: str, grid: np.ndarray) -> mmjax.Sampler:
        return mmjax.Sampler(self.velocity, self.units.shape, np.asarray(grid), solver)

    def stored(self, name: str, sampler: mmjax.Sampler, seed: int, count: int) -> np.ndarray:
        if not (path := self.folder / f"{name} {seed} {count}.npy").exists():
            np.save(path, draw(sampler, seed, count))
        return np.load(path)

    def measure(self, x: np.ndarray) -> list[float]:
        """FD, precision and recall, over sets no larger than the training data, and the median
        distance to the nearest training image."""
        images, size = self.units.decode(x), min(len(x), len(self.data))
        parts = (images[n : n + size] for n in range(0, len(x) - size + 1, size))
        found = [self.reference.metrics(Subset.whole(Dataset(part))) for part in parts]
        means = [np.mean([each[key] for each in found]) for key in ("fd", "precision", "recall")]
        return [*means, self.nearness(images)]

    def nearness(self, images: np.ndarray) -> float:
        return np.median(self.neighbours.kneighbors(rows(self.units.encode(images[:1_000])))[0])

    def best_plain(self, cost: int) -> tuple[str, mmjax.Sampler]:
        """Picks by the test data, on other noise than is reported, which favours the baseline."""
        samplers = {
            f"midpoint x {steps}": self.plain("midpoint", np.linspace(0, 1, steps + 1))
            for steps in (cost // 4, cost // 2)
        }
        fine = draw(self.plain("midpoint", np.linspace(0, 1, 65)), 99, 32)
        for solver in solver_names([FIXED_STEP]):
            steps = most_steps(solver, cost, 1)
            grid = fit_grid(
                lambda g, s=solver: np.ravel(draw(self.plain(s, g), 99, 32) - fine), steps
            )
            samplers[f"{solver} x {steps}, fitted"] = self.plain(solver, grid)
        fds = {n: self.measure(self.stored(n, s, 99, SCREENED))[0] for n, s in samplers.items()}
        print(f"FD of {SCREENED} samples:", {n: round(float(fd), 2) for n, fd in fds.items()})
        return (best := min(fds, key=fds.get)), samplers[best]

    def affine(self, name: str, plain: mmjax.Sampler) -> Callable[[np.ndarray], np.ndarray]:
        """The least map that gives other samples of `plain` the data's mean and covariance."""
        x, y = rows(self.stored(name, plain, 98, SAMPLES).clip(-1, 1)), rows(self.data)
        affine = fit_affine(x, y, np.eye(x.shape[1]))
        return lambda z: np.asarray(affine(z.clip(-1, 1)))

    def denoiser(self, plain: mmjax.Sampler) -> Callable[[np.ndarray], np.ndarray]:
        """The run's score network, trained on the data alone, with its alpha tuned."""
        config = stored_config(self.workdir)
        config.flow.pretrained, config.correctors = str(self.workdir), ("score",)
        config.sampler.update(solver=plain.solver, steps=plain.steps)
        config.score.at_steps, config.marginals.backward_count = (-1,), 0
        config.schedule.update(search="alone", count=1_000)
        config.evaluation.update(count=16, solvers=(), plain_budgets=())
        name = mmjax.run(config, self.folder / "denoiser")["rows"][1]["name"]
        (found,) = mmjax.load(self.folder / "denoiser", row=name).corrections
        move = jax.jit(lambda x: x + found.alpha * found.corrector(np.float32(1), x))
        return lambda x: np.concatenate([move(x[n : n + BATCH]) for n in range(0, len(x), BATCH)])


def rows(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1)


def draw(sampler: mmjax.Sampler, seed: int, count: int) -> np.ndarray:
    batches = sample_batches(partial(sampler.draw, jax.random.key(1_000 + seed)), count, BATCH)
    return np.concatenate(list(batches))


def seconds(sampler: mmjax.Sampler) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        draw(sampler, 0, 4 * BATCH)
        times.append(time.perf_counter() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workdir", type=Path)
    parser.add_argument("--budget", type=int, default=8)
    parser.add_argument("--dearer", type=int, help="another cost at which to show plain solvers")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--denoiser", action="store_true", help="also train that control")
    parser.add_argument("--picture", type=Path)
    flags = parser.parse_args()
    bench, seeds = Bench(flags.workdir), range(flags.seeds)
    validation, samples = bench.units.encode(bench.splits.validation[:]), {}

    for cost in filter(None, (flags.dearer, flags.budget)):
        name, plain = bench.best_plain(cost)
        samples[name] = drawn = [bench.stored(name, plain, seed, SAMPLES) for seed in seeds]
    samples["+ affine map"] = list(map(bench.affine(name, plain), drawn))
    if flags.denoiser:
        samples["+ denoiser"] = list(map(bench.denoiser(plain), drawn))

    samples |= {"its own best plain": [], "improve": []}
    for seed in seeds:
        started, key = time.process_time(), jax.random.key(seed)
        options = {"budget": flags.budget, "validation": validation, "workdir": bench.folder}
        found = mmjax.improve(bench.velocity, bench.data, key=key, **options)
        print(f"Seed {seed}: {time.process_time() - started:.0f} CPU-seconds. {found.findings}")
        euler = bench.plain("euler", np.linspace(0, 1, flags.budget + 1))
        print(f"  {found.solver} x {found.steps}, {found.spec.corrections}, cost {found.cost:.2f}")
        print(f"  {seconds(found) / seconds(euler):.2f} times as long as euler x {flags.budget}")
        baseline = bench.plain(found.findings.solver, found.findings.grid)
        samples["its own best plain"].append(draw(baseline, seed, SAMPLES))
        samples["improve"].append(draw(found, seed, SAMPLES))

    order = np.random.RandomState(0).permutation(len(bench.data))
    real = np.mean(
        [bench.measure(bench.data[np.roll(order, n * SAMPLES)[:SAMPLES]]) for n in seeds], 0
    )
    table = [["real images", "", *real[:1], 0, *real[1:3], bench.nearness(bench.splits.test[:])]]
    for label, sets in samples.items():
        found = np.array([bench.measure(x) for x in sets])
        fd, *others = found.mean(axis=0)
        table.append([label, ", ".join(f"{f:.3g}" for f in found[:, 0]), fd, fd - real[0], *others])
    headers = ["Sampler", "FD by seed", "FD", "Excess FD", "Precision", "Recall", "Nearest"]
    print(tabulate(table, headers, "github", floatfmt=".3f"))
    if flags.picture:
        shown = [sets[0][:24] for sets in (samples[next(iter(samples))], samples["improve"])]
        images = bench.units.decode(np.concatenate(shown))
        to_image(mosaic(images, 24).repeat(2, 0).repeat(2, 1)).save(flags.picture)


if __name__ == "__main__":
    main()
