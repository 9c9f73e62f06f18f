"""Quality against network calls on a real pipeline: `improve` beside diffusers' best schedulers.

    python benchmarks/few_steps.py cifar10

It needs the diffusers extra, and at these defaults a GPU or several hours. It resumes in its
workdir, where it also draws the plot and the samples. Each of mmjax's samplers is exported, and
runs as a scheduler in the same loop as diffusers' own.
"""

import argparse
import itertools
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import jax
import numpy as np
from matplotlib import pyplot
from pipeline_scores import DEVICE, Scorer, stock_schedulers

import mmjax
from mmjax.correctors.gaussian import SeparableGaussian
from mmjax.data.sources import read_source

REFERENCE, FITTING, SHOWN = 1_000, 3_000, 16
PEER, PLAIN = "diffusers' scheduler", "mmjax's best plain solver"
TARGETS = {"data": "improve", "teacher": "improve, with no data"}
# By series, and then by the number of calls.
type Rows = dict[str, dict[int, dict[str, Any]]]


def improved(
    flow: mmjax.Flow, data: np.ndarray | None, budget: int, path: Path
) -> mmjax.ImprovedSampler:
    if not path.exists():
        started = time.perf_counter()
        options = {"key": jax.random.key(0), "budget": budget, "workdir": path.parent}
        mmjax.improve(flow, data, **options).save(path)
        print(f"{path.stem} was fitted in {time.perf_counter() - started:.0f} s.")
    return mmjax.load(path, flow)


def ablations(sampler: mmjax.Sampler, data: np.ndarray) -> Iterator[tuple[str, mmjax.Sampler]]:
    """Yields the fitted sampler's parts, each added to those before it."""
    flow, grid = sampler.flow, np.linspace(0, 1, sampler.steps + 2)[1:]
    params = SeparableGaussian.fit(data).start(grid[0], flow.pipeline.noise_scale(grid[0]))
    start = mmjax.Correction(0, mmjax.CORRECTORS["moments"]().build(params, flow), 1.0)
    yield "ab2 from a Gaussian start", mmjax.Sampler(flow, flow.shape, grid, "ab2", (start,))
    earlier = tuple(each for each in sampler.corrections if each.step < sampler.steps)
    yield "that, with fitted times and weights", replace(sampler, corrections=earlier)


def exported(sampler: mmjax.Sampler) -> mmjax.DiffusersScheduler:
    with tempfile.TemporaryDirectory() as folder:
        sampler.export(folder)
        return mmjax.DiffusersScheduler.from_pretrained(folder)


def shown_series(rows: Rows, network: str) -> Rows:
    """diffusers' scheduler is the one that was screened in `network`."""
    series = {PEER: rows[network]} | {name: rows[name] for name in (PLAIN, *TARGETS.values())}
    return {name: each for name, each in series.items() if each}


def plot(rows: Rows, networks: list[str], path: Path) -> None:
    figure, panels = pyplot.subplots(1, len(networks), figsize=(10, 3.4), layout="constrained")
    calls = sorted({steps for series in rows.values() for steps in series})
    for index, (panel, network) in enumerate(zip(panels, networks, strict=True)):
        for label, series in shown_series(rows, network).items():
            steps = sorted(series)
            kids = np.transpose([series[each]["kid"][index] for each in steps])
            panel.errorbar(steps, *kids, marker="o", capsize=3, label=label)
        panel.set(xscale="log", xlabel="Network calls", ylabel=f"KID in {network}", ylim=(0, None))
        panel.set_xticks(calls, calls)
        panel.minorticks_off()
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)


def show_samples(rows: Rows, path: Path) -> None:
    shown = [(name, n) for name in rows for n in sorted(rows[name])]
    figure, panels = pyplot.subplots(len(shown), figsize=(10, 0.53 * len(shown)), squeeze=False)
    for (panel,), (name, steps) in zip(panels, shown, strict=True):
        panel.imshow(np.concatenate(rows[name][steps]["images"][:SHOWN], axis=1))
        panel.set(xticks=[], yticks=[])
        panel.set_ylabel(f"{name}\n{steps} calls", rotation=0, ha="right", va="center", size=9)
    figure.subplots_adjust(0.18, 0, 1, 1, hspace=0)
    figure.savefig(path, dpi=125)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="a data source of 4,000 images or more")
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument(
        "--networks", nargs=2, default=["facebook/dinov2-small", "microsoft/resnet-50"]
    )
    parser.add_argument("--budgets", nargs="*", type=int, default=[4, 8])
    parser.add_argument("--targets", nargs="*", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--ablation", action="store_true", help="of the fit to the data")
    parser.add_argument("--stock-steps", nargs="*", type=int, default=[4, 7, 10, 24])
    parser.add_argument("--stock", nargs="+", help='those to screen, such as "DDIM, leading"')
    parser.add_argument("--count", type=int, default=1_000)
    parser.add_argument("--batch", type=int, default=25, help="a divisor of the count")
    parser.add_argument("--workdir", type=Path, default=Path("runs/few_steps"))
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    folder, count, networks = arguments.workdir, arguments.count, arguments.networks
    pipe = diffusers.DDPMPipeline.from_pretrained(arguments.model).to(DEVICE)
    flow = mmjax.from_diffusers(pipe)
    images = np.asarray(read_source(arguments.data).train.examples[: REFERENCE + FITTING])
    reference, fitting = np.split(images, [REFERENCE])
    data = fitting.transpose(0, 3, 1, 2) / np.float32(127.5) - 1
    scorer = Scorer(pipe.unet, networks, reference, arguments.batch, folder)
    rows: Rows = defaultdict(dict)

    def print_row(name: str, calls: int | str, row: dict[str, Any]) -> None:
        kids = ["{:.3g} ± {:.2g}".format(*kid) for kid in row["kid"]]
        fractions = ["{:.2f}, {:.2f}".format(*pair) for pair in row["precision_recall"]]
        print("|", " | ".join([name, str(calls), *kids, *fractions]), "|", flush=True)

    def measure(series: str, name: str, scheduler: Any, calls: int) -> None:
        rows[series][calls] = scorer.row(name, scheduler, calls, count)
        print_row(name, calls, rows[series][calls])

    print("| Sampler | Calls | KID in each network | | Precision and recall in each | |")
    for budget, target in itertools.product(arguments.budgets, arguments.targets):
        path = folder / f"{target}-{budget}.safetensors"
        sampler = improved(flow, data if target == "data" else None, budget, path)
        measure(TARGETS[target], TARGETS[target], exported(sampler), budget)
        if target == "data":
            solver, grid = sampler.findings.solver, np.array(sampler.findings.grid)
            plain = mmjax.Sampler(flow, flow.shape, grid, solver, budget=budget)
            measure(PLAIN, f"{PLAIN}, {solver}", exported(plain), budget)
            for name, part in ablations(sampler, data) if arguments.ablation else ():
                measure(name, name, exported(part), budget)
    stock = dict(stock_schedulers(pipe.scheduler.config))
    stock = {name: stock[name] for name in arguments.stock or stock}
    for steps, (index, network) in itertools.product(arguments.stock_steps, enumerate(networks)):
        best = scorer.screen(stock, steps, index)[0]
        measure(network, best, stock[best], steps)
    print_row("Real images", "", scorer.real_row(fitting[:count]))
    plot(rows, networks, folder / "few_steps.png")
    show_samples(shown_series(rows, networks[0]), folder / "few_steps_samples.png")


if __name__ == "__main__":
    main()
