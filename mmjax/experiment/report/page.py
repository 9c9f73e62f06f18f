"""Puts the table, images and curves on one page."""

import base64
import io
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from mmjax.data.dataset import Examples, Subset
from mmjax.data.units import Units
from mmjax.experiment.metrics import find_copies, stored_samples
from mmjax.experiment.report import columns, images, plots, table
from mmjax.experiment.tables import column_names
from mmjax.experiment.workdir import PREVIEW
from mmjax.search.trials import read_trials
from mmjax.storage.samples import read_npz, to_image
from mmjax.storage.tensors import read_tensors
from mmjax.training.loop import read_history

_IMAGES_SHOWN = 48
_POINTS_SHOWN = 2_000


class _Panel(NamedTuple):
    caption: str
    png_base64: str


type _Group = list[_Panel]
# The file of each row's samples, by the row's name.
type _Paths = dict[str, Path]


def render_report(results: dict[str, Any], workdir: Path, train: Subset) -> str:
    real = train.at_most(_POINTS_SHOWN)[:]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    headline, sliced = table.headline(results), table.is_sliced(results)
    paths = {row["name"]: workdir / row["samples"] for row in results["rows"]}
    is_table = "c2st" in results["real"]["metrics"]
    groups = _sliced_groups if sliced else _sample_groups
    return environment.get_template("report.html.jinja").render(
        results=results,
        title=Path(results["config"]["data"]["source"]).name,
        images=real.dtype == np.uint8,
        distance=table.distance_name(results),
        headline=table.columns(results, headline),
        every_row=table.columns(results, results["rows"]),
        lead=table.lead(results),
        notes=table.notes(results),
        sliced=sliced,
        column_plots=list(_column_plots(results, paths, real)) if is_table else [],
        sample_groups=[] if is_table else list(groups(results, paths, real)),
        neighbours=[_neighbours(results, paths, train)] if real.dtype == np.uint8 else [],
        curves=[] if sliced else list(_curves(results, workdir)),
        diagnosis=_diagnosis(results, workdir) if "diagnosis" in results else None,
        studies=[_study(results, study) for study in results.get("studies", {}).values()],
        config=json.dumps(results["config"], indent=2, ensure_ascii=False),
    )


def _column_plots(results: dict[str, Any], paths: _Paths, real: Examples) -> Iterator[_Panel]:
    samples, categories = read_npz(paths[name := results["chosen"]]), results.get("categories", ())
    names = column_names(results.get("columns", ()), real.shape[1])
    which = (
        f"The first {columns.MOST_COLUMNS} columns" if names[columns.MOST_COLUMNS :] else "Columns"
    )
    caption = f"{which} of the training data in grey, and of {name} in blue"
    yield _panel(caption, columns.histograms(samples, real, names, categories))
    # More than two categories have no order.
    ordered = [n for n in range(len(names)) if not categories or len(categories[n]) <= 2]
    if len(shown := ordered[: columns.MOST_COLUMNS]) > 1:
        yield _panel("Rank correlations", columns.correlations(samples, real, names, shown))


def _sample_groups(results: dict[str, Any], paths: _Paths, real: Examples) -> Iterator[_Group]:
    """Yields the chosen sampler with real data, then each corrected one with its baseline."""
    shown = _IMAGES_SHOWN if real.dtype == np.uint8 else _POINTS_SHOWN
    show = partial(_show, real)
    base = results["rows"][0]["name"]
    before = read_npz(paths[base])[:shown]
    chosen = show(f"{results['chosen']}, which generate uses", read_npz(paths[results["chosen"]]))
    uncorrected = [show(f"{base}, uncorrected", before)] if base != results["chosen"] else []
    yield [chosen, show("Real training data", real), *uncorrected]
    for row in sorted(results["rows"], key=lambda row: row["name"] != results["chosen"]):
        if row["corrector"]:
            after, caption = read_npz(paths[row["name"]])[:shown], f"Change from {base}"
            if real.dtype == np.uint8:
                change, gain = images.differences(before, after)
                difference = show(f"{caption}, amplified {gain}x", change)
            else:
                difference = _panel(caption, plots.scatter(after[:500], real, before[:500]))
            baseline = show(f"{row['baseline']}, its baseline", read_npz(paths[row["baseline"]]))
            yield [baseline, show(row["name"], after), difference]


def _sliced_groups(results: dict[str, Any], paths: _Paths, real: Examples) -> Iterator[_Group]:
    """Yields real data with each flow's new samples, then the images of the whole method's."""
    drawn = (_show(real, name, read_npz(path)) for name, path in paths.items())
    yield [_show(real, "Real training data", real), *drawn]
    if real.dtype == np.uint8:
        grids, _ = read_tensors(paths[results["chosen"]].with_name(PREVIEW))
        yield [_panel(c, images.mosaic(np.concatenate(g), g.shape[1])) for c, g in grids.items()]


def _show(real: Examples, caption: str, examples: Examples) -> _Panel:
    if real.dtype == np.uint8:
        return _panel(caption, images.mosaic(examples[:_IMAGES_SHOWN]))
    return _panel(caption, plots.scatter(examples[:_POINTS_SHOWN], real))


def _neighbours(results: dict[str, Any], paths: _Paths, train: Subset) -> _Panel:
    samples = stored_samples(paths[name := results["chosen"]])
    units, flip = Units.from_record(results["units"]), results["config"]["data"]["flip"]
    checked, nearest = find_copies(samples, train, units, flip)
    closest = np.argsort(nearest.ratio)[: _IMAGES_SHOWN // 2]
    mirrored, rows = np.divmod(nearest.rows[closest], len(train))
    originals = np.where(mirrored[:, None, None, None], train[rows][:, :, ::-1], train[rows])
    pairs = np.stack([checked[closest], originals], axis=1).reshape(-1, *units.shape)
    caption = f"The likeliest copies of {name}, each left of its nearest training image"
    return _panel(caption, images.mosaic(pairs))


def _curves(results: dict[str, Any], workdir: Path) -> Iterator[_Panel]:
    yield _panel("Quality against cost", plots.quality(results, "cost"))
    yield _panel("Quality against NFE", plots.quality(results, "nfe"))
    for name, folder in results["networks"].items():
        if history := read_history(workdir / "stages" / folder):
            yield _panel(f"Training the {name}", plots.training_curves(history))
    if tuning := results["tuning"]:
        trials = read_trials(workdir / tuning["trials"])
        for name in results["config"]["correctors"]:
            plot = plots.single_corrections(trials, name, tuning["metric"], tuning["plain_score"])
            yield _panel(f"Tuning one {name} correction", plot)


def _diagnosis(results: dict[str, Any], workdir: Path) -> dict[str, Any]:
    found, curves, strips = results["diagnosis"], [], []
    arrays = read_tensors(workdir / found["diagnosis"])[0]
    arrays |= read_tensors(workdir / found["changes"])[0]
    if "distances" in found:
        curves.append(_panel("Distance between the marginals", plots.marginal_distances(found)))
    if "changes" in arrays:
        caption = f"What corrections change, in {results['protocol']['features']} features"
        curves.append(_panel(caption, plots.feature_changes(arrays["changes"])))
    if "bounds" in found:
        caption = "The paper's bounds, with the largest Jacobian norm that was seen as L"
        curves.append(_panel(caption, plots.bounds(found["times"], found["bounds"])))
    flat = Units.from_record(results["units"]).encoded_shape == (2,)
    captions = {
        "marginals": "Samples" if flat else "t-SNE of samples",
        "features": "t-SNE of the classifier corrector's features",
    }
    for name in (name for name in captions if name in arrays):
        caption = f"{captions[name]}: forward marginals in red, and backward ones in blue"
        strips.append(_panel(caption, plots.marginals(arrays[name])))
    return {"round_trip": found["round_trip"], "curves": curves, "strips": strips}


def _study(results: dict[str, Any], study: dict[str, Any]) -> dict[str, Any]:
    plot = _panel("Dotted: the uncorrected sampler", plots.study(study["points"], study["axis"]))
    return {"title": study["title"], "columns": table.study_columns(results, study), "plot": plot}


def _panel(caption: str, content: Figure | Examples) -> _Panel:
    png = io.BytesIO()
    if isinstance(content, Figure):
        content.savefig(png, format="png", dpi=130)
    else:
        to_image(content).save(png, "PNG")
    return _Panel(caption, base64.b64encode(png.getvalue()).decode())
