"""The schedule stage: the paper's presets, and tuning on the validation split."""

from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import jax

from mmjax.experiment.candidates import Candidate, base_candidate, plain_rivals
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.judge import Judge
from mmjax.experiment.marginals import corrected_steps
from mmjax.experiment.workdir import stage
from mmjax.fitting.progress import progress_bar
from mmjax.fitting.trials import Entry, Plan, Trials
from mmjax.fitting.tuning import tune
from mmjax.sampling.presets import PRESETS


class Schedules(NamedTuple):
    """The plans to report, by name, and the sampler that `generate` uses."""

    plans: dict[str, Plan]
    chosen: Candidate
    tuning: dict[str, Any] | None


def choose_schedules(run: Context, flow: Trained, correctors: Mapping[str, Trained]) -> Schedules:
    config, settings, base = run.config, run.config.schedule, base_candidate(run.config)
    plans = {name: _preset_plan(name) for name in settings.presets}
    if not (correctors and settings.max_corrections):
        return Schedules(plans, base._replace(plan=[(), *plans.values()][-1]), None)

    judge = Judge(run.splits.validation, run.features)
    shape, count = run.units.shape, settings.count
    inputs = {
        "correctors": {name: corrector.folder.name for name, corrector in correctors.items()},
        "validation": judge.protocol,
        "count": count,
        "metric": settings.metric,
    }
    folder = stage(run.workdir, "tuning", inputs)
    fields = {name: corrector.field for name, corrector in correctors.items()}

    @cache
    def trials(plain: Candidate) -> Trials:
        return Trials(
            plain.sampler(flow.field, shape),
            fields,
            lambda batches: judge.score(settings.metric, map(run.units.decode, batches), count),
            key=jax.random.key(run.seed("tuning")),
            count=count,
            batch_size=config.batch_size,
            path=folder / f"{plain.plain_name}.trials.json",
            on_trial=bar.update,
        )

    def score(candidate: Candidate) -> float:
        return trials(candidate._replace(plan=())).score(candidate.plan)

    def cost(candidate: Candidate) -> float:
        return candidate.sampler(flow.field, shape, fields).cost

    with progress_bar("tuning", "trials") as bar:
        unhelpful = []
        for name in correctors:
            steps = corrected_steps(config, name)
            search = settings.betas, settings.max_corrections, settings.negative_alphas
            tuned = list(tune(trials(base), name, steps, *search))
            plans |= {f"{name}_{len(plan)}": plan for plan in tuned}
            unhelpful += [] if tuned else [name]
        best = min((base._replace(plan=plan) for plan in [(), *plans.values()]), key=score)
        # Another solver may do more with the same work than any correction does.
        budget = cost(best)
        rivals = [r for r in plain_rivals(config.evaluation, [budget]) if cost(r) <= budget]
        chosen = min([best, *rivals], key=score)
    tuning = {
        "trials": trials(base).path.relative_to(run.workdir).as_posix(),
        "examples": len(run.splits.validation),
        "metric": settings.metric,
        "plain_score": score(base),
        "chosen_score": score(chosen),
        "unhelpful": unhelpful,
    }
    return Schedules(plans, chosen, tuning)


def _preset_plan(name: str) -> Plan:
    preset = PRESETS[name]
    return tuple(Entry(preset.corrector, n, *preset.entries[n]) for n in sorted(preset.entries))
