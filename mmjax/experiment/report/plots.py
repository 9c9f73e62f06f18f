"""The report's curves and scatter plots."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from mmjax.fitting.trials import Plan


def quality_against_cost(results: dict[str, Any]) -> Figure:
    figure, axes = _axes("cost (flow evaluations)", "Fréchet distance")
    series: dict[str, list[tuple[float, float]]] = {}
    for row in results["rows"]:
        name = f"+ {row['corrector']}" if row["corrector"] else row["solver"]
        series.setdefault(name, []).append((row["cost"], row["metrics"]["fd"]))
    for name, points in series.items():
        style = {"marker": "*", "markersize": 11} if name[0] == "+" else {"marker": "."}
        axes.plot(*zip(*sorted(points), strict=True), label=name, linewidth=1, **style)
    axes.axhline(results["real"]["metrics"]["fd"], color="black", linestyle=":", label="real data")
    axes.loglog()
    _plain_log_ticks(axes.xaxis, axes.yaxis)
    axes.legend(fontsize="small", ncols=2)
    return figure


def training_curves(history: list[dict[str, float]]) -> Figure:
    figure, axes = _axes("training step", "loss")
    for term in history[0]:
        if term not in ("step", "loss", "gradient_norm"):
            points = [(entry["step"], entry[term]) for entry in history]
            axes.plot(*zip(*points, strict=True), ".-", markersize=2, label=term.replace("_", " "))
    axes.legend(fontsize="small")
    return figure


def single_corrections(trials: Mapping[Plan, float], corrector: str, metric: str) -> Figure:
    """Plots the validation score of one noiseless correction against its alpha, step by step."""
    figure, axes = _axes("size of alpha", f"{metric.upper()} on validation data")
    by_step: dict[tuple[int, bool], list[tuple[float, float]]] = {}
    for plan, score in trials.items():
        if len(plan) == 1 and plan[0].corrector == corrector and not plan[0].beta:
            step, alpha = plan[0].step, plan[0].alpha
            by_step.setdefault((step, alpha < 0), []).append((abs(alpha), score))
    for (step, negative), points in sorted(by_step.items()):
        label = f"step {step}, negative" if negative else f"step {step}"
        axes.semilogx(*zip(*sorted(points), strict=True), ".-", label=label)
    axes.axhline(trials[()], color="black", linestyle=":", label="no correction")
    _plain_log_ticks(axes.xaxis)
    axes.legend(fontsize="small", ncols=2)
    return figure


def scatter(
    rows: Float[np.ndarray, "count features"],
    real: Float[np.ndarray, "real features"],
    before: Float[np.ndarray, "count features"] | None = None,
) -> Figure:
    """Plots the first two columns over real data, with a line from `before` to each point."""
    figure = Figure(figsize=(3.4, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*_plane(real).T, ".", markersize=2, color="0.8")
    if before is not None:
        axes.plot(*np.stack([_plane(before), _plane(rows)]).transpose(2, 0, 1), "C3", linewidth=0.7)
    else:
        axes.plot(*_plane(rows).T, ".", markersize=1.5)
    return figure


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
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter(NullFormatter())
