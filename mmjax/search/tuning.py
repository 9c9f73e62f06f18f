"""A greedy search for a corrector's schedule, starting from no correction."""

import math
from collections.abc import Iterator, Sequence

from mmjax.search.trials import Entry, Plan, Trials

# Useful alphas differ by orders of magnitude between correctors, so the search starts from the
# alpha that moves samples by this share of their spread.
_FIRST_MOVE = 0.04
_MAX_DOUBLINGS = 5
# A correction must lower the score by this share to be worth its cost.
_MIN_GAIN = 0.002


def tune(
    trials: Trials,
    corrector: str,
    steps: Sequence[int],
    betas: Sequence[float],
    most: int,
    negative_alphas: bool = False,
) -> Iterator[Plan]:
    """Yields the best plan found with 1, 2, ... corrections, while each beats the one before.

    It yields nothing if no correction beats the plain sampler. A step may be corrected repeatedly.
    """
    plan: Plan = ()
    for _ in range(most):
        best = add_correction(trials, plan, corrector, steps, betas, negative_alphas)
        before = trials.score(plan)
        if trials.score(best) >= before * (1 - math.copysign(_MIN_GAIN, before)):
            return
        yield (plan := best)


def add_correction(
    trials: Trials,
    plan: Plan,
    corrector: str,
    steps: Sequence[int],
    betas: Sequence[float],
    negative_alphas: bool = False,
) -> Plan:
    """Returns `plan` with the best further correction at one of `steps`, even if that harms."""
    longer = [_extend(trials, plan, corrector, step, negative_alphas) for step in steps]
    best = _add_noise(trials, min(longer, key=trials.score), betas)
    return refine(trials, best) if trials.score(best) < trials.score(plan) else best


def refine(trials: Trials, plan: Plan) -> Plan:
    """Tunes each alpha finely, the newest first."""
    for index in reversed(range(len(plan))):
        plan = _climb(trials, plan, index, factor=2**0.5)
    return plan


def _extend(trials: Trials, plan: Plan, corrector: str, step: int, either_sign: bool) -> Plan:
    if same_step := [entry for entry in plan if entry.step == step]:
        alpha = same_step[-1].alpha / 2
    else:
        alpha = _FIRST_MOVE / max(trials.relative_move(plan, corrector, step), 1e-12)
    first = (*plan, Entry(corrector, step, _allowed(trials, alpha)))
    halved = _scaled(trials, first, len(plan), 1 / 2)
    none, half, full = (trials.score(candidate, step) for candidate in (plan, halved, first))
    # Where the parabola through these rises from alpha = 0, no smaller alpha will help.
    if none <= half <= full < math.inf and 4 * half >= 3 * none + full:
        if not either_sign:
            return halved
        first = _scaled(trials, first, len(plan), -1)
    return _climb(trials, first, len(plan), factor=2)


def _climb(trials: Trials, plan: Plan, index: int, factor: float) -> Plan:
    """Scales one entry's alpha down or up by `factor` for as long as that helps."""
    step = plan[index].step
    for scale in (1 / factor, factor):
        start = plan
        for _ in range(_MAX_DOUBLINGS):
            scaled = _scaled(trials, plan, index, scale)
            if trials.score(scaled, step) >= trials.score(plan, step):
                break
            plan = scaled
        if plan != start:
            break
    return plan


def _add_noise(trials: Trials, plan: Plan, betas: Sequence[float]) -> Plan:
    *earlier, newest = plan
    if newest.step == trials.sampler.steps:
        return plan
    noisy = [(*earlier, newest._replace(beta=beta)) for beta in betas]
    return min([plan, *noisy], key=lambda candidate: trials.score(candidate, newest.step))


def _scaled(trials: Trials, plan: Plan, index: int, scale: float) -> Plan:
    entry = plan[index]._replace(alpha=_allowed(trials, plan[index].alpha * scale))
    return (*plan[:index], entry, *plan[index + 1 :])


def _allowed(trials: Trials, alpha: float) -> float:
    return float(f"{math.copysign(min(abs(alpha), trials.largest_alpha), alpha):.3g}")
