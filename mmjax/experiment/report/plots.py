"""The report's curves and scatter plots."""

from collections.abc import Callable, Mapping
from itertools import groupby, zip_longest
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from mmjax.experiment.report.table import study_rows
from mmjax.metrics.components import leading_axes
from mmjax.sampling.spec import SamplerSpec

TIMES_SHOWN = 6
# Where a logarithmic axis has ticks in each decade, up to each span.
_TICKS = [(10, (1, 2, 3, 4, 6, 8)), (300, (1, 2, 5)), (np.inf, (1,))]
_ALONG = {"cost": "cost (flow evaluations)", "nfe": "NFE", "step": "last corrected step"}


def quality(results: dict[str, Any], along: str) -> Figure:
    figure, axes = _axes(_ALONG[along], "Fréchet distance")
    series: dict[str, list[tuple[float, float]]] = {}
    for row in results["rows"]:
        name = f"+ {row['corrector']}" if row["corrector"] else row["solver"]
        series.setdefault(name, []).append((row[along], row["metrics"]["fd"]))
    for name, points in series.items():
        style = {"marker": "*", "markersize": 11} if name[0] == "+" else {"marker": "."}
        axes.plot(*zip(*sorted(points), strict=True), label=name, linewidth=1, **style)
    axes.axhline(results["real"]["metrics"]["fd"], color="black", linestyle=":", label="real data")
    axes.loglog()
    _plain_log_ticks(axes.xaxis, axes.yaxis)
    axes.legend(fontsize="small", ncols=2)
    return figure


def study(points: Mapping[str, dict[str, Any]], along: str) -> Figure:
    """Plots a line for each setting and corrector."""
    figure, axes = _axes(_ALONG[along], "Fréchet distance")
    for label, point in points.items():
        for corrector, rows in groupby(study_rows(point), lambda row: row["corrector"]):
            line = sorted((_place(row, along), row["metrics"]["fd"]) for row in rows)
            name = f"{label}, {corrector or 'no correction'}" if len(points) > 1 else corrector
            axes.plot(*zip(*line, strict=True), ".-", label=name or label)
    for fd in {point["rows"][0]["metrics"]["fd"] for point in points.values()}:
        axes.axhline(fd, color="black", linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(fontsize="x-small")
    return figure


def _place(row: dict[str, Any], along: str) -> int:
    return row.get(along, max((entry["step"] for entry in row["corrections"]), default=0))


def marginal_distances(diagnosis: dict[str, Any]) -> Figure:
    figure, axes = _axes("t", "sliced W2 distance")
    axes.plot(diagnosis["times"], diagnosis["distances"], ".-", label="forward to backward")
    axes.plot(diagnosis["times"], diagnosis["chance"], "k:", label="by chance")
    axes.set_ylim(bottom=0)
    axes.legend(fontsize="small")
    return figure


def bounds(times: list[float], found: dict[str, Any]) -> Figure:
    figure, axes = _axes("t", "W2 distance on arrival")
    axes.semilogy(times, found["plain"], "C0.-", label="exact, uncorrected")
    axes.plot(times, found["lemma"], "C0--", label=f"Lemma 3.3, L = {found['lipschitz']:.3g}")
    axes.plot(times, found["corrected"], "C1.-", label=f"exact, {found['row']}")
    axes.plot(times, found["additive"], "C1--", label="Theorem 3.4, additive")
    axes.plot(times, found["multiplicative"], "C1:", label="Theorem 3.4, multiplicative")
    axes.legend(fontsize="small")
    return figure


def feature_changes(changes: Mapping[str, Float[np.ndarray, " count"]]) -> Figure:
    figure, axes = _axes("distance that a sample's features move", "samples (%)")
    edges = np.histogram_bin_edges(np.concatenate(list(changes.values())), 30)
    for name, moves in changes.items():
        axes.stairs(100 * np.histogram(moves, edges)[0] / len(moves), edges, label=name)
    axes.legend(fontsize="x-small")
    return figure


def marginals(planes: Mapping[str, Float[np.ndarray, "2 points 2"]]) -> Figure:
    """Plots forward samples in red and backward ones in blue, a panel for each time."""
    figure = Figure(figsize=(12, 2.2), layout="constrained")
    panels = figure.subplots(1, TIMES_SHOWN)
    for axes, time in zip_longest(panels, sorted(planes, key=float)):
        axes.set(xticks=[], yticks=[], title=f"t = {time}", visible=time is not None)
        for points, colour in zip(planes.get(time, ()), ("C3", "C0"), strict=False):
            axes.plot(*points.T, ".", color=colour, markersize=2.5, alpha=0.7)
    return figure


def training_curves(history: list[dict[str, float]]) -> Figure:
    figure, axes = _axes("training step", "loss")
    for term in dict.fromkeys(term for entry in history for term in entry):
        if term not in ("step", "loss", "gradient_norm"):
            points = [(entry["step"], entry[term]) for entry in history if term in entry]
            axes.plot(*zip(*points, strict=True), ".-", markersize=2, label=term.replace("_", " "))
    axes.legend(fontsize="small")
    return figure


def single_corrections(
    trials: Mapping[SamplerSpec, float], corrector: str, metric: str, plain: float
) -> Figure:
    """Plots the score of one noiseless correction against its alpha, step by step."""
    figure, axes = _axes("size of alpha", f"{metric.upper()} to the training examples")
    by_step: dict[tuple[int, bool], list[tuple[float, float]]] = {}
    single = {spec.corrections[0]: s for spec, s in trials.items() if len(spec.corrections) == 1}
    for (name, step, alpha, beta), score in single.items():
        if name == corrector and not beta:
            by_step.setdefault((step, alpha < 0), []).append((abs(alpha), score))
    for (step, negative), points in sorted(by_step.items()):
        label = f"step {step}, negative" if negative else f"step {step}"
        axes.semilogx(*zip(*sorted(points), strict=True), ".-", label=label)
    axes.axhline(plain, color="black", linestyle=":", label="no correction")
    _plain_log_ticks(axes.xaxis)
    axes.legend(fontsize="small", ncols=2)
    return figure


def scatter(
    rows: Float[np.ndarray, "count *shape"],
    real: Float[np.ndarray, "real *shape"],
    before: Float[np.ndarray, "count *shape"] | None = None,
) -> Figure:
    """Plots examples in a plane over real data, with a line from `before` to each point.

    The plane is that of the first two columns of rows, or two principal components of arrays.
    """
    if real.ndim > 2:
        # The examples that components were fitted to spread further along them than any others.
        project = _principal_components(real[::2])
        return scatter(*(project(x[1::2]) for x in (rows, real, before) if x is not None))
    figure = Figure(figsize=(3.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*_plane(real).T, ".", markersize=2, color="0.8")
    if before is not None:
        axes.plot(*np.stack([_plane(before), _plane(rows)]).transpose(2, 0, 1), "C3", linewidth=0.7)
    else:
        axes.plot(*_plane(rows).T, ".", markersize=1.5)
    return figure


def _principal_components(
    real: Float[np.ndarray, "count *shape"],
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns the projection on the first two principal components of standardised `real`."""
    mean, deviation = real.mean(axis=0), real.std(axis=0)

    def standardised(x: np.ndarray) -> np.ndarray:
        return ((x - mean) / np.where(deviation, deviation, 1)).reshape(len(x), -1)

    axes = leading_axes(standardised(real), 2)
    return lambda x: standardised(x) @ axes


def _plane(rows: Float[np.ndarray, "count features"]) -> Float[np.ndarray, "count 2"]:
    # One column is plotted against its rank, which draws its distribution function.
    if rows.shape[1] == 1:
        return np.column_stack([rows, rows[:, 0].argsort().argsort() / len(rows)])
    return rows[:, :2]


def _axes(xlabel: str, ylabel: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5, 3.4), layout="constrained")
    return figure, figure.add_subplot(xlabel=xlabel, ylabel=ylabel)


def _plain_log_ticks(*log_axes: Axis) -> None:
    for axis in log_axes:
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=next(s for span, s in _TICKS if high / low < span)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
