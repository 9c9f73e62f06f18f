"""The search with the candidates that a config names: presets, tuned schedules, and `improve`'s."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from mmjax.evaluation.evaluator import Evaluator, Extract
from mmjax.evaluation.examples import FEWEST
from mmjax.experiment.context import Context, Trained, base_spec, taking_classes
from mmjax.experiment.correctors import steps_of
from mmjax.experiment.features import PIXELS
from mmjax.experiment.workdir import SAMPLER, in_use
from mmjax.flows.flow import as_flow
from mmjax.sampling.presets import PRESETS
from mmjax.sampling.spec import CorrectionSpec, SamplerSpec
from mmjax.search.improve import improve, on_decoded
from mmjax.search.problem import Counts, Problem
from mmjax.search.result import load_improved
from mmjax.search.search import VERSION, Search
from mmjax.search.tuning import STRATEGIES, Found, Tuner, whole
from mmjax.solvers import solver_names
from mmjax.storage.tensors import digest
from mmjax.training.progress import progress_bar

# What the name of the row of `improve` ends in, and what its correctors' names begin with.
IMPROVED = "improved"
_MOST_CHECKED = 3
# Of the plain sampler's score.
_LEAST_GAIN = 0.002


@dataclass
class Outcome:
    """What a run reports, and what it chose.

    Attributes:
        chosen: The sampler that `generate` uses.
        correctors: All that the samplers name.
        corrected: The corrected samplers, by the ending of their rows' names.
        baselines: The plain samplers that the search compared them with.
        summaries: The entries "tuning", "check" and "improve" of results.json.
        networks: The stage of `improve`, if it ran.
    """

    chosen: SamplerSpec
    correctors: dict[str, Trained]
    corrected: dict[str, SamplerSpec]
    baselines: list[SamplerSpec] = field(default_factory=list)
    summaries: dict[str, Any] = field(default_factory=lambda: {"tuning": None})
    networks: dict[str, str] = field(default_factory=dict)


def search_samplers(run: Context, flow: Trained, correctors: Mapping[str, Trained]) -> Outcome:
    config, base = run.config, base_spec(run.config)
    corrected = {name: _preset(config, name) for name in config.schedule.presets}
    for name in correctors if config.schedule.search == "whole" else ():
        corrected |= _named(config, name, whole(*_start(config, name)))
    outcome = Outcome([base, *corrected.values()][-1], dict(correctors), corrected)
    if config.improve.budget:
        _improve(run, flow, outcome)
    if is_tuned(config):
        _tune(run, flow, outcome)
    return outcome


def is_tuned(config: ConfigDict) -> bool:
    settings = config.schedule
    return bool(config.correctors and settings.max_corrections and settings.search != "whole")


def _improve(run: Context, flow: Trained, outcome: Outcome) -> None:
    section, (train, validation, _) = run.config.improve.to_dict(), run.splits
    inputs = section | {"flow": flow.name} | _scored_against(run)
    folder = run.store.stage("improve", inputs, VERSION, announce=True).folder
    if not (folder / SAMPLER).exists():
        count, flip = section["count"], run.config.data.flip
        (data, cond), held = run.examples(train, count, flip), run.examples(validation, count)
        starts = run.source and run.latents(run.examples(run.source.train, count, flip).x)
        improve(
            flow.field,
            data,
            key=jax.random.key(run.seed("improve")),
            cond=cond,
            source=starts,
            features=_features(run) or "pixels",
            validation=held.x if held.cond is None else held,
            workdir=folder,
            batch_size=run.config.batch_size,
            **section | {name: section[name] or None for name in ("correctors", "fit_solver")},
        ).save(folder / SAMPLER)

    sampler = load_improved(folder / SAMPLER, flow.field)
    renamed = (c._replace(corrector=f"{IMPROVED}_{c.corrector}") for c in sampler.spec.corrections)
    outcome.chosen, findings = sampler.spec.with_corrections(*renamed), sampler.findings
    for name, corrector in sampler.correctors.items():
        outcome.correctors[f"{IMPROVED}_{name}"] = Trained(corrector, folder, name)
    outcome.corrected |= {IMPROVED: outcome.chosen} if findings.helped else {}
    outcome.baselines.append(SamplerSpec.of(findings.solver, findings.grid))
    summary = {key: getattr(findings, key) for key in ("gain", "error", "helped")}
    outcome.summaries["improve"] = summary | {"summary": str(findings)}
    outcome.networks["improve"] = folder.name


def _tune(run: Context, flow: Trained, outcome: Outcome) -> None:
    """Tunes each corrector apart, and checks the best samplers, with any that `improve` found."""
    config, settings, base = run.config, run.config.schedule, base_spec(run.config)
    search, unhelpful = _open_search(run, flow, outcome.correctors), []
    lowest_alpha = -np.inf if settings.negative_alphas else 0
    ranges = {name: each.method.alpha_range() for name, each in search.correctors.items()}
    with progress_bar("tuning", "trials") as bar:
        trials = search.trials(partial(search.evaluator.distance, settings.metric), bar.update)
        tuner = Tuner(
            trials,
            {name: (max(low, lowest_alpha), high) for name, (low, high) in ranges.items()},
            settings.betas,
            settings.max_corrections,
            least_gain=_LEAST_GAIN * abs(trials.score(base)),
            grid_stride=settings.grid_stride,
        )
        for name in config.correctors:
            found = _named(config, name, STRATEGIES[settings.search](tuner, *_start(config, name)))
            outcome.corrected |= found
            unhelpful += [] if found else [name]
        tuned = (spec for name, spec in outcome.corrected.items() if name != IMPROVED)
        ranked = sorted([base, *tuned], key=trials.score)

    fewest = min(len(run.splits.validation), len(run.splits.train), search.problem.counts.check)
    if run.classes and not config.flow.conditional:
        # No plain sampler can be asked for a class, so none can replace a guided one.
        outcome.chosen = ranked[0]
    elif fewest < FEWEST:
        text = f"No correction is applied: the check needs {FEWEST} examples and samples or more."
        outcome.chosen, outcome.summaries["check"] = base, {"summary": text}
    else:
        improved = [outcome.corrected[IMPROVED]] if IMPROVED in outcome.corrected else []
        budget = max(map(search.cost, [ranked[0], *improved]))
        better = [spec for spec in ranked[: ranked.index(base)] if search.cost(spec) <= budget]
        solvers = solver_names(config.evaluation.solvers)
        baseline = search.baseline(solvers, budget, [base, *outcome.baselines])
        finalists = sorted([*better[:_MOST_CHECKED], *improved], key=trials.score)
        reason = "no tuned schedule scores better than the run's own solver"
        outcome.chosen, findings = search.choose(finalists, baseline, reason)
        outcome.baselines.append(baseline)
        if findings.helped and outcome.chosen not in outcome.corrected.values():
            outcome.corrected[f"{outcome.chosen.corrections[0].corrector}_reduced"] = outcome.chosen
        scores = in_use(**{key: findings.record()[key] for key in ("plain", "corrected")})
        summary = {"baseline": baseline.solver_name, "summary": str(findings)}
        outcome.summaries["check"] = summary | scores
    outcome.summaries["tuning"] = {
        "trials": trials.store.folder.relative_to(run.workdir).as_posix(),
        "examples": len(search.evaluator.data.x),
        "metric": settings.metric,
        "plain_score": trials.score(base),
        "chosen_score": trials.score(outcome.chosen),
        "unhelpful": unhelpful,
    }


def _open_search(run: Context, flow: Trained, correctors: Mapping[str, Trained]) -> Search:
    config = run.config
    source, count, start_inputs = run.starts("validation", config.schedule.count)
    names = {name: corrector.name for name, corrector in correctors.items()}
    metric = config.schedule.metric
    inputs = {"flow": flow.name, "correctors": names, "count": count, "metric": metric}
    stage = run.store.stage("tuning", inputs | start_inputs | _scored_against(run), VERSION, True)

    def as_delivered(x: np.ndarray) -> np.ndarray:
        return x if run.latent_flow else run.units.encode(run.units.decode(x))

    velocity = as_flow(taking_classes(config, flow.field, bool(run.classes)))
    data, held = run.training_examples, run.states(run.splits.validation)
    counts, size = Counts(count, count, count), config.batch_size
    problem = Problem(velocity, data, held, source, counts, size, run.seed("tuning"), as_delivered)
    evaluator = Evaluator(data, held, on_decoded(velocity, _features(run), size), size)
    search = Search(problem, evaluator, stage)
    for name, corrector in correctors.items():
        search.add_corrector(name, corrector.field)
    return search


def _scored_against(run: Context) -> dict[str, Any]:
    """Returns what scores depend on, beside the training data, which is in the flow's name."""
    parts = run.splits.train, run.splits.validation
    labels = run.classes and digest({str(n): run.classes.indices(p) for n, p in enumerate(parts)})
    inputs = {"validation": parts[1].digest(), "features": run.tuning_features.protocol}
    return inputs | in_use(labels=labels)


def _features(run: Context) -> Extract | None:
    """Returns None for pixels, in place of which the evaluator has features of its own."""
    if run.tuning_features.protocol["features"] == PIXELS:
        return None
    return lambda x: np.concatenate(list(run.tuning_features.extract([run.units.decode(x)])))


def _start(config: ConfigDict, name: str) -> tuple[SamplerSpec, dict[str, list[int]]]:
    """Returns the sampler that a corrector's schedule is added to, and its possible steps."""
    base = base_spec(config)._replace(parallel=config.schedule.parallel)
    return base, {name: [n for n in steps_of(config, name) if n <= base.steps - base.parallel]}


def _named(config: ConfigDict, corrector: str, found: Found) -> dict[str, SamplerSpec]:
    prefix = f"{corrector}_parallel" if config.schedule.parallel else corrector
    return {f"{prefix}_{ending}": spec for ending, spec in found}


def _preset(config: ConfigDict, name: str) -> SamplerSpec:
    preset = PRESETS[name]
    preset = preset.for_sigma(config.score.sigma) if config.schedule.scale_presets else preset
    steps = sorted(preset.entries)
    entries = (CorrectionSpec(preset.corrector, n, *preset.entries[n]) for n in steps)
    return base_spec(config).with_corrections(*entries)._replace(parallel=preset.parallel)
