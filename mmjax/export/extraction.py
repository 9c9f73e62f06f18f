"""Reads a sampler's table by running the sampler itself, so no solver is written a second time.

x is a row of coefficients, one for each term. The noise is the first unit vector, and a stand-in
for the velocity and the correctors returns the next unit vector at each call.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.tree_util import Partial
from jaxtyping import Float

from mmjax import moments
from mmjax.correctors.denoiser import denoiser_displacement
from mmjax.errors import UserError
from mmjax.export.table import Call, Run, Table
from mmjax.fields import Batch, Field, Time, bind
from mmjax.flows.adapters import DiffusionFlow, EDMFlow, RectifiedFlow, ReversedTime
from mmjax.flows.flow import Flow
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.schedule import Correction, is_zero
from mmjax.sampling.source import SourceDistribution
from mmjax.solvers import get_solver

Params = dict[str, np.ndarray]

# Weights below this are what rounding leaves of ones that cancel.
_NEGLIGIBLE = 1e-12
_NOT_LINEAR = (
    "This solver can't be exported: a step must be a weighted sum of x and nfe_per_step "
    "velocities, with the same weights for all coordinates. Use another solver."
)


class _Query(NamedTuple):
    """A call of the velocity at time t, or of the moments corrector that has `params`."""

    t: float
    coefficients: Float[np.ndarray, " terms"]
    params: Params | None


def extract_table(sampler: Sampler) -> Table:
    """Returns the table that gives the sampler's samples, or says why there is none."""
    _check_exportable(sampler)
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        adapt = adapter(sampler.flow)
        queries, last = _trace(sampler)
        calls = iter(read_calls(adapt, [each.t for each in queries if each.params is None]))
        points = np.stack([np.eye(len(last))[0], *(each.coefficients for each in queries), last])
        moves = [
            [(k, float(weight)) for k, weight in enumerate(move) if not abs(weight) < _NEGLIGIBLE]
            for move in np.diff(points, axis=0)
        ]
        operations = [each.params or next(calls) for each in queries]
        pipeline = sampler.flow.pipeline
        table = Table(
            operations, moves, (), tuple(sampler.shape), pipeline.patch if pipeline else 0
        )
        _verify(table, sampler, adapt)
    # A user may count calls, steps, or the budget with or without guidance.
    budget = sampler.budget or 0
    steps = {len(table.calls), sampler.steps, int(budget), int(budget // sampler.flow.nfe)}
    return table._replace(steps=sorted(steps - {0}))


def adapter(flow: Flow) -> Callable[[Field], Field]:
    """Returns the map from the network that a scheduler serves to the flow's velocity."""
    if flow.pipeline:
        return flow.pipeline.adapt

    def holds(*kinds: type) -> bool:
        parts = jax.tree.leaves(flow, is_leaf=lambda part: isinstance(part, kinds))
        return any(isinstance(part, kinds) for part in parts)

    if holds(DiffusionFlow, EDMFlow, RectifiedFlow):
        raise UserError(
            "This flow adapts a diffusion model, but doesn't say how its pipeline calls it. Make "
            "the flow with mmjax.from_diffusers(pipe), and don't wrap it. In a run, set "
            "pipeline.pytorch=true."
        )
    return ReversedTime if holds(ReversedTime) else lambda network: network


def read_calls(adapt: Callable[[Field], Field], times: Any) -> list[Call]:
    """Returns how the velocity at each of `times` uses the network."""

    def read(t: Time) -> tuple[Any, ...]:
        asked = []

        def network(timestep: Time, x: Batch) -> Batch:
            asked.extend([timestep, x[0]])
            return jnp.array([0.0, 1.0])

        weights = adapt(network)(t, jnp.array([1.0, 0.0]))
        return *asked, *weights

    columns = jax.jit(jax.vmap(read))(jnp.asarray(times, float))
    return [Call(*row) for row in np.stack(columns, axis=1).tolist()]


def _parts(corrector: Any) -> tuple[Any, tuple[Any, ...]]:
    """Returns the function behind a corrector, fitted or not, and the arguments bound to it."""
    field = getattr(corrector, "field", corrector)
    return getattr(field, "func", None), getattr(field, "args", ())


def _rebuilt(corrector: Field, velocity: Field, match: Callable[..., Batch]) -> Field:
    """Returns an exportable corrector around a stand-in velocity, or as `match(params, t, x)`."""
    function, arguments = _parts(corrector)
    if function is denoiser_displacement:
        return Partial(denoiser_displacement, velocity, np.float64(arguments[1]))
    return partial(match, {name: np.asarray(a, np.float32) for name, a in arguments[0].items()})


def _check_exportable(sampler: Sampler) -> None:
    if get_solver(sampler.solver).nfe_per_step is None:
        raise UserError("An adaptive solver has no fixed timesteps. Export a fixed-step one.")
    if sampler.source.points is not None:
        raise UserError("A scheduler starts from noise, so export a sampler that has no source=.")
    for each in (each for each in sampler.corrections if not is_zero(each.alpha)):
        function, arguments = _parts(each.corrector)
        if function not in (denoiser_displacement, moments.corrector):
            raise UserError(
                f"The corrector at step {each.step} can't be exported: a scheduler has only the "
                "denoiser and moments, and is not told a sample's class. Call improve with "
                'correctors=["denoiser", "moments"], or draw samples with this sampler itself.'
            )
        if each.step < sampler.steps and not is_zero(each.beta):
            raise UserError("A correction that adds noise can't be exported. Set its beta to 0.")
        if function is denoiser_displacement and not _is_own_flow(arguments[0], sampler):
            raise UserError("A denoiser can be exported only if it calls the sampler's own flow.")


def _is_own_flow(velocity: Field, sampler: Sampler) -> bool:
    """Compares outputs where it must, since a corrector may hold the flow in a wrapper."""
    if velocity is sampler.velocity or velocity is sampler.flow.velocity:
        return True
    start = sampler.source.start(jax.random.key(0), np.arange(2), tuple(sampler.shape))
    cond = sampler.flow.default_cond(np.arange(2)) if start.cond is None else start.cond
    own, other = (bind(each, cond)(jnp.array(0.6), start.x) for each in (sampler.flow, velocity))
    return bool(jnp.linalg.norm(own - other) <= 1e-3 * jnp.linalg.norm(own))


def _run(sampler: Sampler, velocity: Field, match: Callable[..., Batch], x: Any) -> np.ndarray:
    """Runs the sampler from the noise x, with stand-ins for its velocity and its moments."""
    corrections = tuple(
        Correction(each.step, _rebuilt(each.corrector, velocity, match), np.asarray(each.alpha))
        for each in sampler.corrections
        if not is_zero(each.alpha)
    )
    solver, grid = jax.device_get((sampler.solver, sampler.grid))
    flow = Flow(velocity, pipeline=sampler.flow.pipeline)
    parts = corrections, sampler.parallel, SourceDistribution(), sampler.restart
    return np.asarray(Sampler(flow, x.shape[1:], grid, solver, *parts).from_noise(x))


def _trace(sampler: Sampler) -> tuple[list[_Query], Float[np.ndarray, " terms"]]:
    """Returns the sampler's queries in their order, and the coefficients of its sample."""
    calls = sampler.steps * (get_solver(sampler.solver).nfe_per_step or 0)
    terms = 1 + calls + len(sampler.corrections)
    queries: list[_Query] = []

    def record(params: Params | None, context: Any, out: Any, t: Any, x: Any) -> None:
        queries.append(_Query(float(np.asarray(t)), np.asarray(x).flatten(), params))
        np.asarray(out)[...] = np.arange(terms) == len(queries)

    def query(params: Params | None, t: Time, x: Batch) -> Batch:
        # Unlike pure_callback, it keeps float64 on the threads where that is not enabled.
        result = jax.ShapeDtypeStruct((1, terms), x.dtype)
        return buffer_callback(partial(record, params), result)(t, x)

    try:
        last = _run(sampler, partial(query, None), query, np.eye(1, terms))[0]
    except UserError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        raise UserError(_NOT_LINEAR) from error
    if len(queries) >= terms or all(each.params for each in queries):
        raise UserError(_NOT_LINEAR)
    return queries, last


def _verify(table: Table, sampler: Sampler, adapt: Callable[[Field], Field]) -> None:
    """Compares the table with the sampler, on random noise and a network that is not linear."""
    if any(k > n for n, move in enumerate(table.moves) for k, _ in move):
        raise UserError(_NOT_LINEAR)
    # Only moments depend on the shape.
    shape = table.shape if len(table.calls) < len(table.operations) else (5,)
    noise = np.random.default_rng(0).standard_normal((2, *shape))

    def network(xp: Any, timestep: Any, x: Any) -> Any:
        return xp.tanh(x + xp.sin(timestep)) / 2

    expected = _run(sampler, adapt(partial(network, jnp)), moments.corrector, noise)
    if not np.isfinite(expected).all():
        raise UserError("This sampler gives NaN or infinite values, so it is not exported.")
    run = Run(table, noise, np.asarray)
    for call in table.calls:
        run.step(network(np, call.timestep, run.value))
    size = np.linalg.norm(expected) + math.sqrt(expected.size)
    if not np.linalg.norm(run.value - expected) <= 1e-6 * size:
        raise UserError(_NOT_LINEAR)
