"""The default candidates: a fitted solver, and a cheaper plain one with tuned correctors."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from mmjax.correctors.denoiser import Denoiser
from mmjax.correctors.interface import Corrector, CorrectorMethod
from mmjax.correctors.sliced import SlicedCorrector
from mmjax.evaluation.evaluator import Scores, allowed_detail
from mmjax.evaluation.examples import Examples
from mmjax.flows.flow import Flow
from mmjax.sampling.cost import NEGLIGIBLE_COST, charged
from mmjax.sampling.spec import CorrectionSpec, SamplerSpec
from mmjax.search.baselines import most_steps
from mmjax.search.fitting import Fitter
from mmjax.search.search import Search
from mmjax.search.solver_fit import fitted_solver
from mmjax.search.trials import Trials
from mmjax.search.tuning import Tuner
from mmjax.training.progress import progress_bar

# The fraction of the budget that a corrector is sized for, and the most that all of them may take.
_FOR_ONE, _FOR_ALL = 1 / 4, 1 / 2
_SOLVERS_TO_CORRECT = 3
_DENOISER_SIGMAS = (0.1, 0.3, 0.7)
_BETAS = (0.05,)
_MOST_TUNED = 2
_TIMES_TUNED = 3
# In the loss, 0.01 of lost precision or recall weighs as much as this many % of the baseline's FD.
_PENALTY = 5
# Trials stay this far inside the check's limit on fine detail, which fresh noise must meet.
_DETAIL_MARGIN = 0.8
# Of the baseline's FD. A correction that gains less is probably fitted to the trials' noise.
_LEAST_GAIN = 0.02

_log = logging.getLogger(__name__)


def default_methods(flow: Flow, spatial: bool, budget: float) -> list[CorrectorMethod]:
    if flow.pipeline:
        # A scheduler can hold only moments, which add nothing to the fitted solver.
        return []
    # The denoiser's noise levels suit images. A table gains more from another solver step.
    denoises = spatial and flow.nfe <= _FOR_ONE * budget
    return [SlicedCorrector(), *(Denoiser(sigma) for sigma in _DENOISER_SIGMAS if denoises)]


def propose(
    search: Search,
    fitter: Fitter,
    methods: Mapping[str, CorrectorMethod | Corrector],
    fit_solver: bool,
    baseline: SamplerSpec,
    solvers: Sequence[str],
    budget: float,
) -> tuple[list[SamplerSpec], str]:
    """Returns candidates within `budget`, the best first, and why if there are none."""
    found: list[SamplerSpec] = []
    reason = "the solver's fit reached NaN or infinite values"
    if methods:
        found, reason = _corrected(search, fitter, methods, baseline, solvers, budget)
    fitted = fitted_solver(search, budget, fitter.count) if fit_solver else []
    if not (found and fitted):
        return found or fitted, reason
    score = _trials(search, baseline).score
    return [*fitted, *found] if score(fitted[0]) < score(found[0]) else [*found, *fitted], reason


def _corrected(
    search: Search,
    fitter: Fitter,
    methods: Mapping[str, CorrectorMethod | Corrector],
    baseline: SamplerSpec,
    solvers: Sequence[str],
    budget: float,
) -> tuple[list[SamplerSpec], str]:
    given = {name: each for name, each in methods.items() if isinstance(each, Corrector)}
    unfitted = {name: each for name, each in methods.items() if not isinstance(each, Corrector)}
    costs = {
        name: charged(method.cost(fitter.context(baseline, [baseline.steps], _FOR_ONE * budget)))
        for name, method in unfitted.items()
    }
    one_step = min(search.cost(SamplerSpec.of(solver, 1)) for solver in solvers)
    spare = min(_FOR_ALL * budget, budget - one_step)
    affordable = {name: method for name, method in unfitted.items() if costs[name] <= spare}
    reason = "no correction helps"
    if left_out := [name for name in unfitted if name not in affordable]:
        cheapest = min(left_out, key=costs.__getitem__)
        reason = (
            f"the corrector {cheapest} costs {costs[cheapest]:.3g} NFE, and the budget leaves "
            f"{spare:.3g}. Raise the budget, or declare FLOPs that can't be counted with mmjax.Flow"
        )
        if not (affordable or given):
            return [], reason
        _log.warning("A corrector is left out: %s.", reason)

    # Every sampler has at most one transport, and tuning adds other correctors while they fit.
    transports, others = (
        max((costs[n] for n, each in affordable.items() if each.is_transport == kind), default=0)
        for kind in (True, False)
    )
    others = others if transports + others <= budget - one_step else 0
    if given:
        base = next(iter(given.values())).base
    elif any(method.is_transport for method in affordable.values()):
        base = _best_within(search, baseline, solvers, budget, budget - transports - others)
    else:
        # These correctors learn from backward marginals, which only an accurate solver gives.
        ranked = search.baselines.ranked(solvers, budget - others)
        base = search.baselines.most_accurate(ranked) if ranked else baseline
    for name, corrector in given.items():
        search.add_corrector(name, corrector)
        if (cost := search.cost(base.adding(CorrectionSpec(name, base.steps, 1.0)))) > budget:
            reason = f"{base.solver_name} with one {name} correction needs a budget of {cost:.3g}"
    for name, method in affordable.items():
        room = budget - search.cost(base) - (others if method.is_transport else 0)
        steps = [base.steps] if method.is_transport or method.single_time else _steps(base.steps)
        room = room if method.is_transport else min(room, _FOR_ONE * budget)
        max_cost = max(room, NEGLIGIBLE_COST)
        search.add_corrector(name, fitter.fit(name, method, base, steps, max_cost))
    return _tune(search, base, baseline, budget), reason


def _best_within(
    search: Search, baseline: SamplerSpec, solvers: Sequence[str], budget: float, room: float
) -> SamplerSpec:
    """Returns the best plain sampler that costs `room` or less."""
    if search.cost(baseline) <= room:
        return baseline
    ranked, nfe = search.baselines.ranked(solvers, budget), search.problem.flow.nfe
    leaders = [spec.solver for spec in ranked if most_steps(spec.solver, room, nfe)]
    return next(iter(search.baselines.ranked(leaders[:_SOLVERS_TO_CORRECT], room)), baseline)


def _tune(
    search: Search, base: SamplerSpec, baseline: SamplerSpec, budget: float
) -> list[SamplerSpec]:
    correctors, objective = dict(search.correctors), search.evaluator.objective
    transports = {name: each for name, each in correctors.items() if each.method.is_transport}
    others = {name: each.steps for name, each in correctors.items() if name not in transports}
    found, fallbacks = [], []
    with progress_bar("tuning", "trials") as bar:
        trials = _trials(search, baseline, bar.update)
        tuner = Tuner(
            trials,
            {name: each.method.alpha_range() for name, each in correctors.items()},
            # A scheduler adds no noise.
            () if search.problem.flow.pipeline else _BETAS,
            _MOST_TUNED,
            least_gain=0 if objective else _LEAST_GAIN,
            affordable=lambda spec: search.cost(spec) <= budget,
        )
        for name, corrector in transports.items():
            step = corrector.steps[-1]
            if not tuner.affordable(whole := base.adding(CorrectionSpec(name, step, 1.0))):
                continue
            # A transport is fitted to the samples as they arrive, so only later corrections follow.
            later = {
                n: kept for n, steps in others.items() if (kept := [s for s in steps if s >= step])
            }
            found += [whole, tuner.refine(whole), *dict(tuner.greedy(whole, later)).values()]
            if params := corrector.method.simplified(corrector.params):
                field = corrector.method.build(params, search.problem.flow)
                search.add_corrector(
                    f"{name}_simplified", replace(corrector, params=params, field=field)
                )
                fallbacks.append(base.adding(CorrectionSpec(f"{name}_simplified", step, 1.0)))
        # A denoiser is worth its many trials only if no transport helps.
        helps = min(map(trials.score, found), default=math.inf) < trials.score(baseline)
        alone = {
            name: steps
            for name, steps in others.items()
            if not (helps and isinstance(correctors[name].method, Denoiser))
        }
        # Corrections at the last time alone are tuned too, since they don't depend on inversion.
        for choices in (alone, {name: steps[-1:] for name, steps in alone.items()}):
            found += dict(tuner.greedy(base, choices)).values()
        finite = (spec for spec in dict.fromkeys(found) if trials.score(spec) < math.inf)
        return [*sorted(finite, key=trials.score), *fallbacks]


def _trials(
    search: Search, baseline: SamplerSpec, on_trial: Callable[[], object] = lambda: None
) -> Trials:
    return search.trials(search.evaluator.objective or _guarded_loss(search, baseline), on_trial)


def _guarded_loss(search: Search, baseline: SamplerSpec) -> Callable[[Examples], float]:
    """Returns the FD or KID over the baseline's, plus penalties for what else a sampler loses."""
    evaluator, validation = search.evaluator, search.problem.validation

    def scores(examples: Examples) -> Scores:
        return evaluator.scores(evaluator.describe(examples), evaluator.training)

    def distance(scores: Scores) -> float:
        return scores.fd if scores.kid is None else scores.kid

    plain, real = scores(search.trial_noise.samples(baseline)), scores(validation)
    wanted = np.array([real.precision, min(plain.recall, real.recall)])
    count = min(search.problem.counts.trial, len(validation.x))
    floors = wanted - np.sqrt(wanted * (1 - wanted) / count)
    detail_limit = _DETAIL_MARGIN * allowed_detail(plain, real)

    def loss(samples: Examples) -> float:
        found = scores(samples)
        lost = float(np.maximum(floors - [found.precision, found.recall], 0).sum())
        harm = max(found.detail / detail_limit - 1, 0) if detail_limit else 0.0
        return distance(found) / max(abs(distance(plain)), 1e-30) + _PENALTY * lost + harm

    return loss


def _steps(last: int) -> list[int]:
    """Returns the steps to correct, spread from the first after t = 0 to the last."""
    return np.unique(np.linspace(1, last, _TIMES_TUNED).round().astype(int)).tolist()
