"""The search for corrections: the transport, and the flow as its own denoiser."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from jax.tree_util import Partial

from mmjax.correctors.denoiser import denoiser_displacement
from mmjax.correctors.transport import Transport
from mmjax.evaluation.evaluator import Evaluator, Scores, allowed_detail
from mmjax.evaluation.examples import Examples
from mmjax.fields import Field
from mmjax.sampling.sampler import Sampler
from mmjax.search.problem import Problem
from mmjax.search.trials import Entry, Plan, States, Trials, with_plan
from mmjax.search.tuning import add_correction, refine
from mmjax.training.progress import progress_bar

TRANSPORT = "transport"
# The transport as far as its first marginals. It has far fewer numbers to fit.
MARGINALS = "marginals"
TRANSPORTS = TRANSPORT, MARGINALS
_DENOISERS = {f"denoiser {sigma}": sigma for sigma in (0.1, 0.3, 0.7)}
# Only this one is also tried in reverse, where it sharpens. The others then exaggerate shapes.
_FINEST = next(iter(_DENOISERS))
_BETAS = (0.05,)
_MOST_DENOISINGS = 2
_MOST_EARLIER_TIMES = 2
# A hundredth of precision or recall that is lost weighs as much as this many hundredths of the FD.
_PENALTY = 5
# The search keeps this far inside the check's limit on fine detail, which fresh noise must meet.
_DETAIL_MARGIN = 0.8
# Of the plain sampler's FD. A denoiser that gains less likely fits the trials' noise.
_LEAST_GAIN = 0.02


def correctors(velocity: Field, transport: Transport | None) -> dict[str, Field]:
    """Returns every corrector that a plan can name."""
    fields: dict[str, Field] = {
        name: Partial(denoiser_displacement, velocity, np.float32(sigma))
        for name, sigma in _DENOISERS.items()
    }
    if transport:
        first_steps = transport._replace(legs=(), affine=None, last_marginals=None)
        fields |= {TRANSPORT: transport.field, MARGINALS: first_steps.field}
    return fields


def find_plans(
    problem: Problem,
    evaluator: Evaluator,
    base: Sampler,
    fields: Mapping[str, Field],
    budget: float,
    baseline: Sampler,
) -> list[Plan]:
    """Returns corrections of `base` that may beat the `baseline`, the most promising first.

    It scores them against the training examples alone.
    """
    count, key = problem.share(10), problem.key("trials")
    cond = base.source.cond(key, count)

    def scores(examples: Examples) -> Scores:
        return evaluator.scores(evaluator.describe(examples), evaluator.training)

    plain, real = scores(problem.samples(baseline, "trials", count)), scores(problem.validation)

    def objective(batches: Iterable[States]) -> float:
        found = scores(Examples(np.concatenate(list(batches)), cond))
        lost = _shortfall(found, plain, real, min(count, len(problem.validation.x)))
        limit = _DETAIL_MARGIN * allowed_detail(plain, real)
        harm = max(found.detail / limit - 1, 0) if limit else 0.0
        return found.fd / max(plain.fd, 1e-30) + _PENALTY * lost + harm

    def denoised(plan: Plan, steps: list[int]) -> Plan:
        """Adds more and more denoising, while that helps and is affordable."""
        for _ in range(_MOST_DENOISINGS):
            longer = (*plan, Entry(_FINEST, base.steps, 1.0))
            if with_plan(base, fields, longer).cost > budget:
                break
            tried = (
                add_correction(trials, plan, name, steps, _BETAS, name == _FINEST)
                for name in _DENOISERS
            )
            best = min(tried, key=trials.score)
            if trials.score(best) >= trials.score(plan) - _LEAST_GAIN:
                break
            plan = best
        return plan

    with progress_bar("corrections", "trials") as bar:
        path, size = problem.folder / "trials.json", problem.batch_size
        trials = Trials(
            base,
            fields,
            objective,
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
            plans += [moved, denoised(moved, [base.steps]), refine(trials, moved)]
        if min(map(trials.score, plans), default=math.inf) >= 1:
            plans.append(denoised((), _times(base.steps)))
        finite = (plan for plan in dict.fromkeys(plans) if plan and trials.score(plan) < math.inf)
        return sorted(finite, key=trials.score)


def _shortfall(found: Scores, plain: Scores, real: Scores, count: int) -> float:
    """How far, beyond noise, precision is below real data's and recall below the plain one."""
    wanted = np.array([real.precision, min(plain.recall, real.recall)])
    floors = wanted - np.sqrt(wanted * (1 - wanted) / count)
    return float(np.maximum(floors - [found.precision, found.recall], 0).sum())


def _times(steps: int) -> list[int]:
    """The denoiser does nothing at t = 0."""
    return np.unique(np.linspace(1, steps, 1 + _MOST_EARLIER_TIMES).round().astype(int)).tolist()
