"""A table's samples beside its data: each column's histogram, and the columns' correlations."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import rankdata

from mmjax.data.columns import Cells, Rows

MOST_COLUMNS = 32
_ACROSS, _BINS, _MOST_BARS, _LONGEST_NAME = 4, 30, 12, 28
# The quantiles between which a histogram lies. Values beyond them count in its outer bins.
_SHOWN = (0.005, 0.995)


def histograms(
    samples: Rows, real: Rows, names: Sequence[str], categories: Sequence[Sequence[str]]
) -> Figure:
    """Plots the data in grey, and the samples as a line or as dots."""
    down = -(-min(len(names), MOST_COLUMNS) // _ACROSS)
    figure = Figure(figsize=(11, 2.1 * down), layout="constrained")
    for index, axes in enumerate(figure.subplots(down, _ACROSS, squeeze=False).flat):
        if index >= len(names):
            axes.set_visible(False)
            continue
        sides = real[:, index], samples[:, index]
        title = _short(names[index])
        if any(empty := [np.isnan(cells).mean() for cells in sides]):
            title += "\nempty in {:.0%} of data, {:.0%} of samples".format(*empty)
        axes.set_title(title, size=9, parse_math=False)
        axes.tick_params(labelsize=7)
        axes.set_yticks([])
        if len(filled := sides[0][~np.isnan(sides[0])]):
            texts = categories[index] if categories else ()
            few = texts or len(np.unique(np.concatenate(sides))) <= _MOST_BARS
            if few:
                _bars(axes, sides, texts)
            else:
                _steps(axes, sides, filled)
    return figure


def correlations(samples: Rows, real: Rows, names: Sequence[str], shown: Sequence[int]) -> Figure:
    """Plots Spearman's correlations of the columns at the indices `shown`."""
    figure = Figure(figsize=(11, 4), layout="constrained")
    ours, theirs = (_rank_correlations(rows[:, shown]) for rows in (samples, real))
    matrices = {"Data": theirs, "Samples": ours, "Samples − data": ours - theirs}
    panels, labels = figure.subplots(1, 3, sharey=True), [_short(names[n]) for n in shown]
    for axes, (title, matrix) in zip(panels, matrices.items(), strict=True):
        image = axes.imshow(matrix, cmap="RdBu_r", vmin=-1, vmax=1)
        axes.set_title(title, size=9)
        axes.set_xticks(range(len(shown)), labels, rotation=90, size=7, parse_math=False)
    panels[0].set_yticks(range(len(shown)), labels, size=7, parse_math=False)
    figure.colorbar(image, ax=panels, shrink=0.7)
    return figure


def _bars(axes: Axes, sides: Sequence[Cells], texts: Sequence[str]) -> None:
    """Shows the most frequent values."""
    both = np.concatenate(sides)
    values, counts = np.unique(both[~np.isnan(both)], return_counts=True)
    values = np.sort(values[np.argsort(-counts)[:_MOST_BARS]])
    real, samples = ((cells[:, None] == values).mean(axis=0) for cells in sides)
    axes.bar(range(len(values)), real, color="0.8")
    axes.plot(samples, "o", markersize=4)
    labels = [_short(texts[int(value)]) if texts else f"{value:g}" for value in values]
    axes.set_xticks(range(len(values)), labels, rotation=45 * bool(texts), parse_math=False)


def _steps(axes: Axes, sides: Sequence[Cells], filled: Cells) -> None:
    low, high = np.quantile(filled.astype(float), _SHOWN)
    edges = np.histogram_bin_edges([], _BINS, (low, high))
    if not np.any(filled % 1):
        # Each bin gets as many whole numbers as the next.
        width = np.ceil((high - low + 1) / _BINS)
        edges = np.arange(np.floor(low) - 0.5, high + width + 0.5, width)
    for cells, is_real in zip(sides, (True, False), strict=True):
        counts = np.histogram(cells[~np.isnan(cells)].clip(edges[0], edges[-1]), edges)[0]
        axes.stairs(counts / len(cells), edges, fill=is_real, color="0.8" if is_real else "C0")


def _rank_correlations(rows: Rows) -> Rows:
    """An empty cell counts as its column's middle rank, and a constant column has 0."""
    ranks = rankdata(rows, axis=0, nan_policy="omit")
    centred = np.nan_to_num(ranks - (np.sum(~np.isnan(rows), axis=0) + 1) / 2)
    unit = centred / np.maximum(np.linalg.norm(centred, axis=0), 1e-12)
    return unit.T @ unit


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 1]}…"
