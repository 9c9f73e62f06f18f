"""`improve`: the search with its default candidates, for a flow and an array."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from numbers import Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mmjax.correctors.interface import Corrector, CorrectorMethod
from mmjax.errors import UserError, look_up
from mmjax.evaluation.evaluator import Evaluator, Extract
from mmjax.evaluation.natural_images import pretrained_network
from mmjax.fields import BatchLike, Field
from mmjax.flows.flow import Flow, retraced
from mmjax.randomness import seed_of
from mmjax.sampling.cost import flops_per_nfe
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.baselines import most_steps
from mmjax.search.candidates import default_methods, propose
from mmjax.search.fitting import Fitter, get_method, method_name, stage_inputs
from mmjax.search.problem import Problem, check_counts, examples_of, make_problem
from mmjax.search.result import ImprovedSampler, conditions_structure
from mmjax.search.search import VERSION, Search
from mmjax.search.teacher import teacher_samples
from mmjax.solvers import FIXED_STEP, get_solver, solver_names
from mmjax.storage.store import locked_stage
from mmjax.training.batching import apply_in_batches

_COUNT, _LEAST_COUNT = 20_000, 512
# In one set of samples: 1 GB of float32, and for a pipeline the FLOPs of one step.
_MOST_NUMBERS, _PIPELINE_FLOPS = 2**28, 1e13
_TEACHER_FLOPS = _PIPELINE_FLOPS / 2
_BATCH, _PIPELINE_BATCH = 128, 16

_log = logging.getLogger(__name__)


def improve(
    velocity: Field,
    data: BatchLike | None = None,
    *,
    key: PRNGKeyArray,
    budget: float,
    cond: PyTree | None = None,
    source: BatchLike | None = None,
    validation: BatchLike | tuple[BatchLike, PyTree] | None = None,
    solvers: Sequence[str] = ("fixed_step",),
    correctors: Sequence[str | CorrectorMethod | Corrector] | None = None,
    fit_solver: bool | None = None,
    features: Extract | Literal["pixels"] | None = None,
    objective: Callable[..., float] | None = None,
    workdir: str | Path | None = None,
    count: int | None = None,
    batch_size: int | None = None,
) -> ImprovedSampler:
    """Finds the best sampler of a frozen flow that costs at most `budget` evaluations of it.

    It first finds the best sampler with no correction, the baseline. It then fits a solver and
    correctors to `data`. Such a sampler is returned only if it beats the baseline on held-out
    examples and fresh noise, and is no worse in measures that the fit did not optimise.

    Args:
        velocity: The flow, `velocity(t, x)`, from noise at t = 0 to data at t = 1.
        data: [examples, *shape], floating-point examples of what the flow should generate.
            Without it, the flow's own samples at many steps are the target, and `velocity` must be
            a `Flow` with a `shape`, as `from_diffusers` returns.
        key: The source of all randomness.
        budget: The maximum cost per sample, in network evaluations (NFE). Corrections count by
            their FLOPs.
        cond: A batched pytree with each example's conditions, if the flow takes any.
        source: [points, *shape] that the flow starts from, if not standard normal noise. If there
            is one point for each example, each stays paired with that example's conditions.
        validation: Held-out examples, or with `cond` a pair of examples and their conditions.
            By default, 15% of `data` is held out.
        solvers: Names in `SOLVERS` to choose from. "fixed_step" means all but the adaptive ones.
            A fitted solver is always based on "ab2".
        correctors: What to try: names in `CORRECTORS`, methods with settings, or results of
            `fit_corrector`. The default is "sliced", and for images also "denoiser". A diffusers
            pipeline has none by default. An empty list alone gives the baseline.
        fit_solver: Whether to also try a solver whose start, times and weights are fitted. By
            default it is tried for pipelines and with DINOv2's features, unless `correctors` is
            given.
        features: Maps a NumPy batch of samples to [batch, features], in which samplers are compared
            by the Fréchet distance (FD). By default, natural images are compared by the KID in
            DINOv2, which is downloaded, and other data in features of its own. "pixels" asks for
            the latter in any case.
        objective: Your own measure to minimise, in place of the FD. `objective(samples)`, or with
            conditions `objective(samples, cond)`, returns a number for a NumPy batch.
        workdir: A folder in which the search resumes after a kill.
        count: The number of samples that are drawn to fit correctors, and the maximum number of
            examples that are used. The search's time grows with it. The default is 20,000,
            or fewer for large examples and for a diffusers pipeline.
        batch_size: The most samples that are solved at once: by default 128, or 16 for a pipeline.

    Returns:
        An `ImprovedSampler`. Call it as `sampler(key, count)`. Its `findings` say what was
        measured, and `save` writes it to a file.

    Example:
        >>> sampler = mmjax.improve(velocity, data, key=key, budget=8)  # doctest: +SKIP
        >>> sampler(key, 64).shape, sampler.cost <= 8  # doctest: +SKIP
        ((64, 2), True)
    """
    flow = retraced(velocity)
    solvers, seed = check_settings(flow.nfe, budget, solvers, correctors), seed_of(key)
    if not (callable(features) or features in (None, "pixels")):
        raise UserError(f'features must be a function, "pixels" or None, not {features!r:.80}.')
    if batch_size is None:
        batch_size = _PIPELINE_BATCH if flow.pipeline else _BATCH
    check_counts(_COUNT if count is None else count, batch_size)
    if data is None:
        shape = _state_shape(flow, source)
        # The teacher's samples take longer than all the rest.
        count = count or default_count(flow, shape, _TEACHER_FLOPS)
        sizes = {"count": count, "batch_size": batch_size, "seed": seed}
        examples = teacher_samples(
            flow, shape, cond, source, budget=budget, workdir=workdir, **sizes
        )
    else:
        examples = examples_of(flow, "data", data, cond, batch_size)
        count = count or default_count(flow, examples.x.shape[1:])
    problem, fitting_source = make_problem(
        flow, examples, cond, source, validation, count, batch_size, seed
    )
    evaluator = _evaluator(problem, features, objective)
    if fit_solver is None:
        fit_solver = correctors is None and bool(evaluator.network or flow.pipeline)
    if correctors is None:
        correctors = default_methods(flow, evaluator.spatial, budget)
    methods = _by_name(correctors, flow)
    _warn_if_unsavable(problem.data.cond)

    inputs = {"budget": float(budget), "solvers": solvers, "count": int(count), "seed": seed}
    inputs |= {"fit_solver": bool(fit_solver), "pretrained_features": bool(evaluator.network)}
    inputs |= _identify(workdir, problem, fitting_source, evaluator, solvers, methods)
    with locked_stage(workdir, "improve", inputs, VERSION) as store:
        search = Search(problem, evaluator, store)
        fitter = Fitter(flow, problem.data, fitting_source, count, batch_size, problem.seed, store)

        baseline = search.baseline(solvers, budget)
        finalists: list[SamplerSpec] = []
        if not (methods or fit_solver):
            reason = "no corrector was asked for"
        elif not objective and search.matches_data(baseline):
            reason = "it already scores as real data does"
        else:
            finalists, reason = propose(
                search, fitter, methods, fit_solver, baseline, solvers, budget
            )
        chosen, findings = search.choose(finalists, baseline, reason)
        plain_times = {s.solver: list(s.times) for s in search.baselines.ranked(solvers, budget)}

    failed = not findings.helped and (methods or fit_solver)
    _log.log(logging.WARNING if failed else logging.INFO, "%s", findings)
    if cond is None:
        # Samples then take the flow's own prompts or classes in turn, if it has any.
        fitting_source = SourceDistribution(fitting_source.points, shuffle=False)
    found = chosen, flow, problem.shape, fitting_source, search.correctors, findings
    return ImprovedSampler.of(*found, budget, plain_times)


def _evaluator(
    problem: Problem, features: Extract | str | None, objective: Callable[..., float] | None
) -> Evaluator:
    flow, batch_size = problem.flow, problem.batch_size
    network = pretrained_network(flow, problem.data.x, batch_size) if features is None else None
    own = features if callable(features) else None
    extract, objective = (on_decoded(flow, each, batch_size) for each in (own, objective))
    return Evaluator(problem.data, problem.validation, extract, batch_size, objective, network)


def _state_shape(flow: Flow, source: BatchLike | None) -> tuple[int, ...]:
    if flow.shape:
        return flow.shape
    if source is None:
        raise UserError(
            "Give data, or the shape of one x: mmjax.Flow(velocity, shape=...), or "
            "mmjax.from_torch(module, shape=...)."
        )
    return np.shape(source)[1:]


def default_count(flow: Flow, shape: tuple[int, ...], flops: float = _PIPELINE_FLOPS) -> int:
    count = min(_COUNT, _MOST_NUMBERS // math.prod(shape))
    if flow.pipeline:
        count = min(count, int(flops / flops_per_nfe(flow, shape, None)))
    return max(count, _LEAST_COUNT)


def check_settings(
    nfe: int,
    budget: float,
    solvers: Sequence[str],
    correctors: Sequence[Any] | None,
) -> list[str]:
    """Returns the solvers' names. `nfe` is that of one call of the velocity."""
    if isinstance(solvers, str) or not solvers or not all(isinstance(s, str) for s in solvers):
        raise UserError(f"solvers must be a list of names in mmjax.SOLVERS, not {solvers!r:.80}.")
    per_step = {name: get_solver(name).nfe_per_step or 0 for name in solver_names([FIXED_STEP])}
    least = nfe * min(look_up(per_step, name, "solver") for name in solver_names(solvers))
    if not (isinstance(budget, Real) and least <= budget < math.inf):
        raise UserError(f"budget must be a number from {least} up, for one step, not {budget!r}.")
    if not isinstance(correctors, list | tuple | None):
        raise UserError(f'correctors must be a list, such as ["score"], not {correctors!r:.80}.')
    for each in correctors or ():
        if (each.method if isinstance(each, Corrector) else get_method(each)).adds_classes:
            raise UserError("improve takes no class guidance, which no plain sampler can match.")
    bases = {each.base for each in correctors or () if isinstance(each, Corrector)}
    if len(bases) > 1 or any(base.steps > most_steps(base.solver, budget, nfe) for base in bases):
        raise UserError(
            "Fitted correctors must be for one fixed-step solver and one grid, within the budget, "
            f"but are for {', '.join(base.solver_name for base in bases)}."
        )
    return [name for name in per_step if name in solver_names(solvers)]


def _warn_if_unsavable(cond: PyTree) -> None:
    try:
        conditions_structure(cond)
    except UserError as error:
        _log.warning("The result can be used, but not saved. %s", error)


def _identify(
    workdir: str | Path | None,
    problem: Problem,
    source: SourceDistribution,
    evaluator: Evaluator,
    solvers: Sequence[str],
    methods: Mapping[str, CorrectorMethod | Corrector],
) -> dict[str, Any]:
    """Returns what tells this search from others in a workdir, beside its plain settings."""
    if not workdir:
        return {}
    fitted = [each.params for each in methods.values() if isinstance(each, Corrector)]
    arrays = problem.data, problem.validation, problem.source, evaluator.fingerprint(), fitted
    parts = arrays, [get_solver(name) for name in solvers]
    described = {"correctors": {name: _description(each) for name, each in methods.items()}}
    return described | stage_inputs(workdir, "improve", problem.flow, problem.shape, source, parts)


def _by_name(
    correctors: Sequence[str | CorrectorMethod | Corrector], flow: Flow
) -> dict[str, CorrectorMethod | Corrector]:
    """Names each by its method. The second of one method gets the ending _2, and so on."""
    named: dict[str, CorrectorMethod | Corrector] = {}
    for each in correctors:
        method = each.method if isinstance(each, Corrector) else get_method(each)
        names = (method_name(method) + f"_{n}" * (n > 1) for n in range(1, len(correctors) + 1))
        name = next(name for name in names if name not in named)
        if isinstance(each, Corrector):
            named[name] = replace(each, field=method.build(each.params, flow))
        else:
            named[name] = method
    return named


def _description(corrector: CorrectorMethod | Corrector) -> dict[str, Any]:
    if isinstance(corrector, Corrector):
        return _description(corrector.method) | {"base": corrector.base.record()}
    return asdict(corrector) | {"version": corrector.version}


def on_decoded(flow: Flow, function: Callable[..., Any] | None, batch_size: int) -> Any:
    """The search works on latents, and a user's functions take examples."""
    if function is None or not flow.has_latents:
        return function
    return lambda x, *cond: function(apply_in_batches(flow.decode, x, batch_size), *cond)
