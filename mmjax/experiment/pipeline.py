"""A run: data → flow → marginals → correctors → search → metrics → report.

A run of a sliced-Wasserstein flow has the same ends, and `SlicedRun` between them. Each point of a
study repeats the stages after the flow.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from mmjax.data.classes import ClassList
from mmjax.data.dataset import Source, Subset
from mmjax.data.reading import columns_like, reading_options
from mmjax.data.sources import read_source
from mmjax.data.splits import Splits, split_source
from mmjax.data.units import Units
from mmjax.errors import UserError, explaining
from mmjax.experiment.autoconfig import autoconfigure
from mmjax.experiment.checks import check_config, check_data, check_flow, check_meaning
from mmjax.experiment.config.loading import complete, load_config
from mmjax.experiment.context import Context, Trained, is_conditional
from mmjax.experiment.correctors import fit_corrector_stage
from mmjax.experiment.diagnosis import Diagnosis
from mmjax.experiment.features import load_features
from mmjax.experiment.flow import fit_flow, flow_name, flow_stage, import_flow
from mmjax.experiment.outline import announce, check_space, describe_data
from mmjax.experiment.pretrained import LoadedFlow, find_flow, names_function
from mmjax.experiment.report.page import render_report
from mmjax.experiment.rows import measure_rows
from mmjax.experiment.search import search_samplers
from mmjax.experiment.studies import STUDIES, study_configs
from mmjax.experiment.swf import SlicedRun
from mmjax.experiment.tables import (
    check_untransformed,
    fit_table,
    generate_labels,
    transforms_columns,
)
from mmjax.experiment.workdir import CONFIG, REPORT, RESULTS, SOURCE, claim, in_use
from mmjax.fields import Field
from mmjax.pretrained.families import UserFlow
from mmjax.storage.files import atomic_write, read_record, write_record
from mmjax.storage.paths import as_path
from mmjax.storage.samples import write_npz

_log = logging.getLogger(__name__)


def run(
    config: ConfigDict | str | Path, workdir: str | Path, *, flow: Field | str | None = None
) -> dict[str, Any]:
    """Runs an experiment, or resumes it. This is the command `mmjax run`.

    Args:
        config: A config, or the name or path of one, as `load_config` takes it.
        workdir: The folder for its stages, results.json and report.html.
        flow: Your own flow, as a velocity or as `module:function`, where `flow.pretrained` names
            a function or a workdir of one.

    Returns:
        What results.json holds.

    Example:
        >>> mmjax.run("moons", "runs/moons")["chosen"]  # doctest: +SKIP
    """
    config = complete(config.to_dict()) if isinstance(config, ConfigDict) else load_config(config)
    workdir = as_path(workdir)
    if isinstance(flow, str) and names_function(flow) and names_function(config.flow.pretrained):
        config.flow.pretrained = flow
    check_config(config)
    context, loaded = _prepare(config, workdir, flow)
    sliced = SlicedRun(context) if config.method == "swf" else None

    with claim(workdir):
        describe_data(context)
        write_record(workdir / CONFIG, {"config": config.to_dict()})
        results = sliced.results() if sliced else _marginal_matching(context, loaded)
        results |= {"units": context.units.record(), "config": config.to_dict()}
        results |= context.names | in_use(latent_shape=context.latent_flow and context.shape)
        page = render_report(results, workdir, context.splits.train)
        # The stage keeps these results when a run with other settings replaces the top ones.
        inputs = {key: results[key] for key in ("config", "networks", "real", "tuning")}
        for folder in (context.store.stage("results", inputs).folder, workdir):
            with atomic_write(folder / REPORT) as file:
                file.write(page.encode(errors="replace"))
            write_record(folder / RESULTS, results)
        return read_record(workdir / RESULTS)


def _prepare(
    config: ConfigDict, workdir: Path, flow: Field | str | None
) -> tuple[Context, LoadedFlow | None]:
    """Fetches and checks all that the run and its studies need."""
    if flow is not None and not config.flow.pretrained:
        raise UserError("This run makes its own flow. To use yours, set flow.pretrained to it.")
    generate_labels(config)
    splits, data = _read(config, config.data.source)
    like = columns_like(data.columns, splits.train.example_shape)
    source, starts = _read(config, config.flow.source, like) if config.flow.source else (None, data)
    columns = data.columns or starts.columns
    if source:
        check_untransformed(config, config.flow.source, starts)
    autoconfigure(config, splits)
    check_config(config)
    check_data(config, splits, source)
    for name, _, point in study_configs(config):
        with explaining(f"The study {name} cannot run"):
            check_config(point)
            check_data(point, splits, source)
    classes = ClassList.of(splits.train) if is_conditional(config, *config.correctors) else None
    loaded = None
    if config.flow.pretrained:
        loaded = find_flow(
            config.flow.pretrained, flow, pipeline=config.pipeline, **config.pretrained
        )
        check_flow(config, splits, classes, loaded)
        class_names = classes.names(data.label_names) if classes else ()
        check_meaning(config, data._replace(columns=columns), class_names, loaded)
    units = (loaded and loaded.units) or _fit_units(config, data, splits)
    if not units.table:
        check_untransformed(config, config.data.source, data)
    name, weights = config.evaluation.features, config.evaluation.feature_weights
    features = tuning_features = load_features(name, weights, splits.train, units)
    if config.schedule.features not in ("", name):
        tuning_features = load_features(config.schedule.features, "", splits.train, units)
    names = in_use(columns=columns, label_names=data.label_names, categories=data.categories)
    names |= in_use(label_column=data.label_column)
    own = loaded.flow.field if loaded and isinstance(loaded.flow, UserFlow) else None
    latent_flow = own if own and own.has_latents else None
    parts = splits, units, features, tuning_features, classes, source, names, latent_flow
    return Context(config, workdir, *parts), loaded


def _fit_units(config: ConfigDict, data: Source, splits: Splits) -> Units:
    if transforms_columns(config) and len(splits.train.example_shape) == 1:
        return Units.of_table(fit_table(config, data, splits.train))
    # Rows are standardised only for a flow that was trained on them so.
    standardise = config.data.standardise and not config.flow.pretrained
    return Units.fit(splits.train, standardise, config.data.log1p)


def _read(config: ConfigDict, name: str, like: Sequence[str] = ()) -> tuple[Splits, Source]:
    source = read_source(name, **reading_options(config.data), columns=like)
    return split_source(source, config.data.validation_fraction), source


def _marginal_matching(run: Context, loaded: LoadedFlow | None) -> dict[str, Any]:
    folder = flow_stage(run, loaded and loaded.flow)
    points = (replace(run, config=config) for _, _, config in study_configs(run.config))
    check_space(run, points, flow_name(run.config, folder))
    announce(run, loaded and loaded.flow, folder)
    flow = import_flow(run, loaded.flow, folder) if loaded else fit_flow(run, folder)
    diagnosis = Diagnosis(run, flow) if run.config.diagnosis.count else None
    # Before the correctors, so that its warning comes before their long work.
    findings = diagnosis.of_flow() if diagnosis else {}
    correctors, results = _correct(run, flow)
    if diagnosis:
        results["diagnosis"] = findings | diagnosis.of_correctors(correctors, results["rows"])
    for name, label, config in study_configs(run.config):
        _log.info("Study %s: %s", name, label)
        study = {"title": STUDIES[name].title, "axis": STUDIES[name].axis, "points": {}}
        study = results.setdefault("studies", {}).setdefault(name, study)
        study["points"][label] = _correct(replace(run, config=config), flow)[1]
    if run.source:
        results["networks"]["source"] = _keep_source(run, run.source.test).name
    return results | in_use(classes=run.classes and run.classes._asdict())


def _correct(run: Context, flow: Trained) -> tuple[dict[str, Trained], dict[str, Any]]:
    correctors = {name: fit_corrector_stage(run, flow, name) for name in run.config.correctors}
    networks = {name: part.folder.name for name, part in ({"flow": flow} | correctors).items()}
    outcome = search_samplers(run, flow, correctors)
    results = measure_rows(run, flow, outcome) | outcome.summaries
    return outcome.correctors, results | {"networks": networks | outcome.networks}


def _keep_source(run: Context, held_out: Subset) -> Path:
    """Stores the points that the rows started from, for `generate`."""
    points = held_out.at_most(run.config.evaluation.count)
    folder = run.store.stage("source", {"points": points.digest()}).folder
    if not (folder / SOURCE).exists():
        write_npz(folder / SOURCE, points.batches(), len(points))
    return folder
