"""The search for corrections: the transport, and the flow as its own denoiser."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from jax.tree_util import Partial

from mmjax.correctors.denoiser import denoiser_displacement
from mmjax.fields import Field
from mmjax.fitting.improve.problem import Examples, Problem
from mmjax.fitting.improve.referee import Referee, Verdict
from mmjax.fitting.improve.transport import Transport
from mmjax.fitting.progress import progress_bar
from mmjax.fitting.trials import Entry, Plan, States, Trials, with_plan
from mmjax.fitting.tuning import add_correction, refine
from mmjax.sampling.sampler import Sampler

TRANSPORT = "transport"
_DENOISERS = {f"denoiser {sigma}": sigma for sigma in (0.1, 0.3, 0.7)}
# Only this one is also tried in reverse, where it sharpens. The others then exaggerate shapes.
_FINEST = next(iter(_DENOISERS))
_BETAS = (0.05,)
_MOST_DENOISINGS = 2
_MOST_EARLIER_TIMES = 2
# A hundredth of precision or recall that is lost weighs as much as this many hundredths of the FD.
_PENALTY = 5
# Added where the plain sampler has the lower FD or better detail. No precision makes up for that.
_NO_GAIN = 100
# Of the plain sampler's FD. A denoiser that gains less likely fits the validation set's noise.
_LEAST_GAIN = 0.02


def correctors(velocity: Field, transport: Transport | None) -> dict[str, Field]:
    """Returns every corrector that a plan can name."""
    fields: dict[str, Field] = {
        name: Partial(denoiser_displacement, velocity, np.float32(sigma))
        for name, sigma in _DENOISERS.items()
    }
    return fields | ({TRANSPORT: transport.field} if transport else {})


def shortfall(verdict: Verdict, plain: Verdict, real: Verdict, count: int) -> float:
    """How far, beyond noise, precision is below real data's and recall below the plain one."""
    wanted = np.array([real.precision, min(plain.recall, real.recall)])
    floors = wanted - np.sqrt(wanted * (1 - wanted) / count)
    return float(np.maximum(floors - [verdict.precision, verdict.recall], 0).sum())


def find_plan(
    problem: Problem,
    referee: Referee,
    base: Sampler,
    fields: Mapping[str, Field],
    budget: float,
    rivals: tuple[Verdict, Verdict],
) -> Plan:
    """Returns the best corrections of `base`. `rivals` are the best plain sampler and real data."""
    count, key = problem.share(10), problem.key("trials")
    (plain, real), cond = rivals, base.origin.cond(key, count)

    def judge(batches: Iterable[States]) -> float:
        verdict = referee.verdict(referee.rows(Examples(np.concatenate(list(batches)), cond)))
        lost = shortfall(verdict, plain, real, min(count, len(problem.validation.x)))
        harm = verdict.harm(plain, real)
        useless = verdict.fd >= plain.fd or harm > 0
        return verdict.fd / plain.fd + _PENALTY * lost + harm + _NO_GAIN * useless

    def denoised(plan: Plan, steps: list[int]) -> Iterator[Plan]:
        """Yields plans with more and more denoising, while that helps and is affordable."""
        for _ in range(_MOST_DENOISINGS):
            longer = (*plan, Entry(_FINEST, base.steps, 1.0))
            if with_plan(base, fields, longer).cost > budget:
                return
            tried = (
                add_correction(trials, plan, name, steps, _BETAS, name == _FINEST)
                for name in _DENOISERS
            )
            best = min(tried, key=trials.score)
            if trials.score(best) >= trials.score(plan) - _LEAST_GAIN:
                return
            yield (plan := best)

    with progress_bar("corrections", "trials") as bar:
        path, size = problem.folder / "trials.json", problem.batch_size
        trials = Trials(
            base,
            fields,
            judge,
            key=key,
            count=count,
            batch_size=size,
            path=path,
            on_trial=bar.update,
            largest_alpha=1.0,
        )
        plans: list[Plan] = []
        if TRANSPORT in fields:
            # The transport is fitted to the samples as they come, so only later corrections follow.
            moved = (Entry(TRANSPORT, base.steps, 1.0),)
            plans += [refine(trials, moved), *denoised(moved, [base.steps])]
        if min(map(trials.score, plans), default=math.inf) >= _NO_GAIN:
            plans += denoised((), _times(base.steps))
        return min([(), *plans], key=trials.score)


def _times(steps: int) -> list[int]:
    """The denoiser does nothing at t = 0."""
    return np.unique(np.linspace(1, steps, 1 + _MOST_EARLIER_TIMES).round().astype(int)).tolist()
