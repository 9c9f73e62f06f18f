"""The schedule stage: the paper's presets, and tuning on the validation split."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from mmjax.experiment.candidates import Candidate, base_candidate, given_conditions, plain_rivals
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.marginals import corrected_steps
from mmjax.experiment.reference import ClassJudge, ReferenceSet
from mmjax.experiment.workdir import stage
from mmjax.flows.flow import as_flow
from mmjax.sampling.presets import PRESETS
from mmjax.search.strategies import SEARCHES, Found, Search, whole
from mmjax.search.trials import Entry, Trials
from mmjax.training.progress import progress_bar

_MOST_CHECKED = 3


class Schedules(NamedTuple):
    """What a run reports, and what it may choose from.

    Attributes:
        corrected: The corrected samplers, by name.
        chosen: The one that `generate` uses, unless the check prefers another.
        tuning: Its scores, or None if nothing was tuned.
        rivals: Plain samplers to report beside those that the evaluation tries by itself.
        finalists: The best plain sampler, and the corrected ones that scored better.
        plains: All the plain samplers that tuning scored.
    """

    corrected: dict[str, Candidate]
    chosen: Candidate
    tuning: dict[str, Any] | None
    rivals: tuple[Candidate, ...] = ()
    finalists: tuple[Candidate, ...] = ()
    plains: tuple[Candidate, ...] = ()


def choose_schedules(run: Context, flow: Trained, correctors: Mapping[str, Trained]) -> Schedules:
    config, settings, base = run.config, run.config.schedule, base_candidate(run.config)
    corrected = {name: _preset(config, name) for name in settings.presets}
    if settings.search == "whole":
        for name in correctors:
            corrected |= _named(config, name, whole(name, _tuned_steps(config, name)))
    if not is_tuned(config):
        return Schedules(corrected, [base, *corrected.values()][-1], None)

    origin, count, start_inputs = run.starts("validation", settings.count)
    key, validation = jax.random.key(run.seed("tuning")), run.splits.validation
    judge: ReferenceSet | ClassJudge = ReferenceSet(validation, run.tuning_features)
    if run.classes:
        asked = np.asarray(origin.cond(key, count))
        judge = ClassJudge(validation, run.tuning_features, run.classes, asked)
    inputs = {
        "correctors": {name: corrector.name for name, corrector in correctors.items()},
        "validation": judge.protocol,
        "count": count,
        "metric": settings.metric,
    }
    folder = stage(run.workdir, "tuning", inputs | start_inputs)
    fields = given_conditions(config, origin, {n: part.field for n, part in correctors.items()})

    @cache
    def trials(plain: Candidate) -> Trials:
        return Trials(
            run.sampler(plain, flow, origin),
            fields,
            lambda batches: judge.score(settings.metric, map(run.units.decode, batches), count),
            key=key,
            count=count,
            batch_size=config.batch_size,
            path=folder / f"{plain.plain_name}{'-parallel' * plain.parallel}.trials.json",
            on_trial=bar.update,
        )

    def score(candidate: Candidate) -> float:
        return trials(candidate._replace(plan=())).score(candidate.plan)

    def cost(candidate: Candidate) -> float:
        return run.sampler(candidate, flow, origin, correctors).cost

    tuned, unhelpful = base._replace(parallel=settings.parallel), []
    options = settings.betas, settings.max_corrections, settings.negative_alphas
    with progress_bar("tuning", "trials") as bar:
        for name in correctors:
            steps = _tuned_steps(config, name)
            search = Search(trials(tuned), name, steps, *options, settings.grid_stride)
            corrected |= (found := _named(config, name, SEARCHES[settings.search](search)))
            unhelpful += [] if found else [name]
        best = min([base, *corrected.values()], key=score)
        # Another solver may do more with the same work than any correction does.
        budget = cost(best)
        rivals = [
            r
            for r in plain_rivals(config.evaluation, [budget / as_flow(flow.field).nfe])
            if cost(r) <= budget
        ]
        chosen, leader = (min([first, *rivals], key=score) for first in (best, base))
        affordable = sorted((c for c in corrected.values() if cost(c) <= budget), key=score)
        better = [each for each in affordable if score(each) < score(leader)]
    tuning = {
        "trials": trials(tuned).path.relative_to(run.workdir).as_posix(),
        "examples": len(validation),
        "metric": settings.metric,
        "plain_score": score(tuned),
        "chosen_score": score(chosen),
        "unhelpful": unhelpful,
    }
    if "guidance" in correctors:
        # No plain sampler can be asked for a class, so none can stand in for a guided one.
        return Schedules(corrected, chosen, tuning)
    finalists = leader, *better[:_MOST_CHECKED]
    return Schedules(corrected, chosen, tuning, finalists=finalists, plains=(base, *rivals))


def is_tuned(config: ConfigDict) -> bool:
    settings = config.schedule
    return bool(config.correctors and settings.max_corrections and settings.search != "whole")


def _tuned_steps(config: ConfigDict, name: str) -> list[int]:
    last = config.sampler.steps - config.schedule.parallel
    return [step for step in corrected_steps(config, name) if step <= last]


def _named(config: ConfigDict, corrector: str, found: Found) -> dict[str, Candidate]:
    base, parallel = base_candidate(config), config.schedule.parallel
    prefix = f"{corrector}_parallel" if parallel else corrector
    return {f"{prefix}_{end}": base._replace(plan=plan, parallel=parallel) for end, plan in found}


def _preset(config: ConfigDict, name: str) -> Candidate:
    base, preset = base_candidate(config), PRESETS[name]
    if config.schedule.scale_presets:
        preset = preset.for_sigma(config.score.sigma)
    plan = tuple(Entry(preset.corrector, n, *preset.entries[n]) for n in sorted(preset.entries))
    return base._replace(plan=plan, parallel=preset.parallel)
