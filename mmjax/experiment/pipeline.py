"""A run: data → flow → marginals → correctors → schedules → evaluation → report.

A run of a sliced-Wasserstein flow has the same ends, and `SlicedRun` between them.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mmjax.data.sources import read_source
from mmjax.data.splits import split_source
from mmjax.data.units import Units
from mmjax.experiment.checks import check_config, check_data, check_flow
from mmjax.experiment.config.loading import complete, load_config
from mmjax.experiment.context import Context
from mmjax.experiment.correctors import CORRECTORS
from mmjax.experiment.evaluation import evaluate
from mmjax.experiment.features import load_features
from mmjax.experiment.flow import fit_flow, import_flow
from mmjax.experiment.frozen import Frozen, find_flow
from mmjax.experiment.report.page import render_report
from mmjax.experiment.schedules import choose_schedules
from mmjax.experiment.swf import SlicedRun
from mmjax.experiment.workdir import CONFIG, REPORT, RESULTS, claim, stage
from mmjax.storage.files import atomic_write, read_record, write_record


def run(config: ConfigDict | str | Path, workdir: str | Path) -> dict[str, Any]:
    """Runs or resumes an experiment in `workdir`, and returns what results.json holds."""
    config = complete(config.to_dict()) if isinstance(config, ConfigDict) else load_config(config)
    workdir = Path(workdir).expanduser()
    check_config(config)
    source = read_source(config.data.source, config.data.image_size, config.data.crop)
    splits = split_source(source, config.data.validation_fraction)
    check_data(config, splits)
    frozen = None
    if config.flow.pretrained:
        frozen = find_flow(config.flow.pretrained, **config.pretrained)
        check_flow(config, splits, frozen)
    # Rows are standardised only for a flow that was trained on them so.
    standardise = config.data.standardise and not frozen
    units = (frozen and frozen.units) or Units.fit(splits.train, standardise)
    features = load_features(
        config.evaluation.features, config.evaluation.feature_weights, splits.train, units
    )
    context = Context(config, workdir, splits, units, features)
    sliced = SlicedRun(context) if config.method == "swf" else None

    with claim(workdir):
        write_record(workdir / CONFIG, {"config": config.to_dict()})
        results = sliced.results() if sliced else _marginal_matching(context, frozen)
        results |= {"units": asdict(units), "config": config.to_dict()}
        page = render_report(results, workdir, splits.train)
        # The stage keeps these results when a run with other settings replaces the top ones.
        inputs = {key: results[key] for key in ("config", "networks", "real", "tuning")}
        for folder in (stage(workdir, "results", inputs, announce=False), workdir):
            with atomic_write(folder / REPORT) as file:
                file.write(page.encode())
            write_record(folder / RESULTS, results)
        return read_record(workdir / RESULTS)


def _marginal_matching(run: Context, frozen: Frozen | None) -> dict[str, Any]:
    flow = import_flow(run, frozen.flow) if frozen else fit_flow(run)
    correctors = {name: CORRECTORS[name].fit(run, flow, name) for name in run.config.correctors}
    schedules = choose_schedules(run, flow, correctors)
    networks = {name: part.folder.name for name, part in ({"flow": flow} | correctors).items()}
    results = evaluate(run, flow, correctors, schedules)
    return results | {"tuning": schedules.tuning, "networks": networks}
