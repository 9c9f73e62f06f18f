"""The search: the best plain sampler, a cheaper one with corrections, and a check between them."""

import logging
import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from mmjax.correctors.transport import Transport
from mmjax.errors import UserError, look_up
from mmjax.evaluation.evaluator import Evaluator, Extract
from mmjax.evaluation.examples import FEWEST
from mmjax.fields import BatchLike, Field
from mmjax.flows.flow import as_flow, retraced
from mmjax.pretrained.user import matching_fingerprint
from mmjax.processes import by_leader, several
from mmjax.randomness import seed_of
from mmjax.sampling.sampler import Sampler
from mmjax.search.baselines import PlainSamplers, Ranked
from mmjax.search.corrections import correctors, find_plans
from mmjax.search.finals import Finals
from mmjax.search.improved import Improved, as_literal, probe
from mmjax.search.problem import Problem, pose
from mmjax.search.transport import Transports
from mmjax.search.trials import Entry
from mmjax.solvers import FIXED_STEP, SOLVERS, solver_names
from mmjax.storage.files import own_folder, read_record
from mmjax.storage.paths import as_path
from mmjax.storage.tensors import digest

# The most of the budget that the flow's steps give up for a transport, and for a denoiser.
_SHARE = 1 / 4
_SOLVERS_TO_CORRECT = 3
# Of the search. Work that another version began in a workdir is not taken up.
_VERSION = 2

_log = logging.getLogger(__name__)


def improve(
    velocity: Field,
    data: BatchLike,
    *,
    key: PRNGKeyArray,
    budget: float,
    cond: PyTree | None = None,
    source: BatchLike | None = None,
    features: Extract | None = None,
    validation: BatchLike | tuple[BatchLike, PyTree] | None = None,
    workdir: str | Path | None = None,
    count: int = 20_000,
    batch_size: int = 128,
    solvers: Sequence[str] = (FIXED_STEP,),
) -> Improved:
    """Returns the best sampler of a frozen flow that costs at most `budget` evaluations of it.

    Args:
        velocity: The flow, from t = 0 to data at t = 1.
        data: A batch of what it should make, in its own space and of any shape.
        key: The source of all noise in the search.
        budget: The most that a sample may cost, corrections included.
        cond: A batched pytree with each example's conditions, if the flow takes any.
        source: Points that the flow starts from, if not standard normal noise. As many as there
            are examples stay paired with their conditions.
        features: Maps a NumPy batch to the rows in which it is judged.
        validation: Held-out examples, or with `cond` a pair of those and their conditions.
            By default, 15% of `data`.
        workdir: A folder in which the search resumes after a kill.
        count: The samples, and the most examples, that the transport is fitted to. All the work
            is in proportion to it.
        batch_size: The most samples that are solved at once.
        solvers: The solvers to choose from.
    """
    check_settings(as_flow(velocity).nfe, budget, count, batch_size, solvers)
    if several() and not workdir:
        raise UserError("With several processes, improve needs a workdir= that all of them see.")
    problem = pose(
        retraced(velocity), data, cond, source, validation, count, batch_size, seed_of(key)
    )
    outputs = probe(problem.velocity, problem.shape, problem.fitting)
    evaluator = Evaluator(problem.data, problem.validation, features, batch_size)
    try:
        as_literal(problem.data.cond)
    except UserError as error:
        _log.warning("The result can be used, but not saved. %s", error)
    solvers = solver_names(solvers)
    inputs = {"probe": outputs, "budget": float(budget), "solvers": solvers, "version": _VERSION}
    if workdir:
        records = sorted(as_path(workdir).glob("improve-*/probe.json"))
        earlier = (read_record(path)["value"] for path in records)
        inputs |= _identity(problem, evaluator) | {"probe": matching_fingerprint(outputs, earlier)}
    with (
        tempfile.TemporaryDirectory() as scratch,
        own_folder(workdir or scratch, "improve", by_leader(lambda: inputs)) as folder,
    ):
        problem = replace(problem, folder=folder)
        problem.remember("probe", lambda: inputs["probe"])
        sampler = _search(problem, evaluator, budget, solvers)
    _log.log(logging.INFO if sampler.findings.helped else logging.WARNING, "%s", sampler.findings)
    return sampler


def _search(problem: Problem, evaluator: Evaluator, budget: float, solvers: list[str]) -> Improved:
    plains, finals = PlainSamplers(problem, evaluator), Finals(problem, evaluator)
    ranked = plains.rank(solvers, budget)
    plain = finals.best_plain(plains.leader(ranked), plains.most_accurate(ranked))
    base, plans, transport, fields = plain, [], None, {}
    reason = "it already scores as real data does"
    if not finals.looks_real(plain):
        transports = Transports(problem, evaluator.spatial)
        base, transport = _base(problem, plains, transports, ranked, plain, budget)
        fields = correctors(problem.velocity, transport)
        found = problem.remember(
            "plans", lambda: find_plans(problem, evaluator, base, fields, budget, plain)
        )
        plans = [tuple(Entry(*entry) for entry in plan) for plan in found]
        reason = "no correction helps"
        if not transport:
            reason = "beside this flow's FLOPs, a transport costs more than the budget leaves"
    plan, findings = finals.best_plan(plain, base, fields, plans, reason)
    chosen = replace(base if plan else plain, source=problem.fitting)
    return Improved.of(chosen, plan, transport, findings)


def _base(
    problem: Problem,
    plains: PlainSamplers,
    transports: Transports,
    ranked: list[Ranked],
    plain: Sampler,
    budget: float,
) -> tuple[Sampler, Transport | None]:
    """Returns the best plain sampler that leaves room for corrections, and its transport."""
    # A denoiser is a call of the flow and a little arithmetic.
    denoising = 1.01 * as_flow(problem.velocity).nfe
    # Its noise levels suit images. A table gains more from another step of the solver.
    reserved = transports.spatial and denoising <= 1.02 * _SHARE * budget
    left = budget - denoising if reserved else budget
    room = left - transports.affordable(_SHARE * budget)[1]
    base = plain
    if plain.cost > room:
        leaders = [
            each.sampler.solver for each in ranked if plains.steps_within(each.sampler.solver, room)
        ]
        base = next(
            iter(plains.rank(leaders[:_SOLVERS_TO_CORRECT], room)), Ranked(0, plain)
        ).sampler
    stages, _ = transports.affordable(left - base.cost)
    return base, None if stages is None else transports.fitted(base, stages)


def check_settings(
    calls: int, budget: float, count: int, batch_size: int, solvers: Sequence[str]
) -> None:
    """`calls` are those of the flow in one evaluation of the velocity."""
    if isinstance(solvers, str) or not solvers:
        raise UserError(f"solvers must be a list of names, not {solvers!r}.")
    methods = (
        look_up({n: SOLVERS[n] for n in solver_names([FIXED_STEP])}, name, "solver")
        for name in solver_names(solvers)
    )
    least = calls * min(method.nfe_per_step for method in methods)
    if not (isinstance(budget, Real) and least <= budget < math.inf):
        raise UserError(
            f"budget must be a number from {least} up, which buys a step, not {budget!r}."
        )
    for name, value, lowest in [("count", count, 2 * FEWEST), ("batch_size", batch_size, 1)]:
        if not isinstance(value, int | np.integer) or value < lowest:
            raise UserError(f"{name} must be a whole number from {lowest} up, not {value!r}.")


def _identity(problem: Problem, evaluator: Evaluator) -> dict[str, Any]:
    features = evaluator.validation.described.features[:FEWEST]
    parts = problem.data, problem.validation, problem.fitting, problem.judging, features
    arrays = {str(n): np.asarray(part) for n, part in enumerate(jax.tree.leaves(parts))}
    return {"arrays": digest(arrays), "count": problem.count, "seed": problem.seed}
