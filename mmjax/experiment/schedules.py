"""The schedule stage: the paper's presets, and tuning on the validation split."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from mmjax.experiment.context import Context, Trained
from mmjax.experiment.correctors import corrected_steps
from mmjax.experiment.flow import plain_sampler
from mmjax.experiment.judge import Judge
from mmjax.experiment.workdir import stage
from mmjax.fitting.progress import progress_bar
from mmjax.fitting.trials import Entry, Plan, Trials
from mmjax.fitting.tuning import tune
from mmjax.sampling.presets import PRESETS


class Schedules(NamedTuple):
    """The plans to report, by name, and the one that `generate` uses (empty for none)."""

    plans: dict[str, Plan]
    chosen: Plan
    tuning: dict[str, Any] | None


def choose_schedules(run: Context, flow: Trained, correctors: Mapping[str, Trained]) -> Schedules:
    config, settings = run.config, run.config.schedule
    plans = {name: _preset_plan(name) for name in settings.presets}
    if not (correctors and settings.max_corrections):
        return Schedules(plans, list(plans.values())[-1] if plans else (), None)

    inputs = {
        "correctors": {name: corrector.folder.name for name, corrector in correctors.items()},
        "validation": run.splits.validation.digest(),
        "count": settings.count,
    }
    folder = stage(run.workdir, "tuning", inputs)
    judge = Judge(run.splits.validation, run.units)
    with progress_bar("tuning", "trials") as bar:
        trials = Trials(
            plain_sampler(config, flow.field, run.units.shape),
            {name: corrector.field for name, corrector in correctors.items()},
            lambda batches: judge.fd(map(run.units.decode, batches)),
            key=jax.random.key(run.seed("tuning")),
            count=settings.count,
            batch_size=config.batch_size,
            path=folder / "trials.json",
            on_trial=bar.update,
        )
        unhelpful = []
        for name in correctors:
            steps = corrected_steps(config, name)
            tuned = list(tune(trials, name, steps, settings.betas, settings.max_corrections))
            plans |= {f"{name}_{len(plan)}": plan for plan in tuned}
            unhelpful += [] if tuned else [name]
        chosen = min([(), *plans.values()], key=trials.score)
        tuning = {
            "stage": folder.name,
            "examples": len(run.splits.validation),
            "plain_fd": trials.score(()),
            "chosen_fd": trials.score(chosen),
            "unhelpful": unhelpful,
        }
    return Schedules(plans, chosen, tuning)


def _preset_plan(name: str) -> Plan:
    preset = PRESETS[name]
    return tuple(Entry(preset.corrector, n, *preset.entries[n]) for n in sorted(preset.entries))
