"""The transport from a sampler's samples to the data, given their conditions.

It standardises a sample, moves it by a sliced flow and an affine map, matches each coordinate's
marginal, and returns to the data's units. So no column's scale or outliers matter.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, PyTree

from mmjax.correctors.affine import Affine, fit_affine
from mmjax.correctors.interface import Samples
from mmjax.fields import Batch, Field, Time
from mmjax.metrics.components import leading_axes
from mmjax.metrics.scaling import Scaling, fit_scaling
from mmjax.sliced.conditions import Conditions, Encoded, fit_conditions
from mmjax.sliced.means import Centre, balanced, fit_centre, fit_shifts
from mmjax.sliced.modes import Modes, fit_modes, fit_transfers, has_rare_mode, transfer
from mmjax.sliced.pyramid import Stage
from mmjax.sliced.stage import FittedStage, Points, blank_stage, fit_stages
from mmjax.sliced.transport import MapOptions, Maps, fit_maps

Flat = Float[Array, "batch size"]
Table = Float[Array | np.ndarray, "groups size"]

_ROUNDS = 2
# In standard errors. More leaves real differences, and less fits the noise of small tables.
_TOLERANCE = 1.0


class Transport(NamedTuple):
    """Its parts, in the order in which they act. Those that are None are skipped.

    Attributes:
        conditions: Encodes a sample's conditions. A class that it doesn't know is left alone.
        centre: The data's mean given those, which is subtracted first and added last.
        bias: The error of the samples' mean, given their continuous conditions.
        class_shifts: Moves each class by the error of its mean.
        scaling: Standardises data that has one mode.
        modes: Finds a sample's mode in other data, and standardises it within that.
        mode_shifts: Moves each mode by the error of its mean.
        transfers: For each class, the fraction of each mode's samples that goes to each mode.
        first_marginals: A 1-D map for each coordinate.
        stages: The sliced flow.
        affine: Matches the leading moments, which the sliced flow's last steps leave noisy.
        last_marginals: A 1-D map for each coordinate, which restores edges and flat regions.
        bounds: Each coordinate's range in the data. No sample is moved further outside it.
    """

    conditions: Conditions
    centre: Centre | None = None
    bias: Centre | None = None
    class_shifts: Table | None = None
    scaling: Scaling | None = None
    modes: Modes | None = None
    mode_shifts: Table | None = None
    transfers: Float[Array | np.ndarray, "classes modes modes"] | None = None
    first_marginals: Maps | None = None
    stages: Sequence[FittedStage] = ()
    affine: Affine | None = None
    last_marginals: Maps | None = None
    bounds: Float[Array | np.ndarray, "2 size"] | None = None

    @property
    def field(self) -> Field:
        return Partial(_displacement, jax.device_put(self))


class _Standardised(NamedTuple):
    z: Flat
    given: Encoded
    modes: Int[Array, " batch"]
    centre: Flat


def _displacement(transport: Transport, t: Time, x: Batch, cond: PyTree | None = None) -> Batch:
    state = _standardise(transport, x, cond)
    state = state._replace(z=_match(transport.first_marginals, state.z))
    points = _points(transport, state, x.shape)
    for stage in transport.stages:
        points = stage(points)
    z = points.x.reshape(len(x), -1)
    z = _match(transport.last_marginals, transport.affine(z) if transport.affine else z)
    scaling, rows = _scaling(transport, state.modes), x.reshape(len(x), -1)
    moved = state.centre + (scaling.decode(z) if scaling else z)
    if transport.bounds is not None:
        low, high = transport.bounds
        moved = jnp.clip(moved, jnp.minimum(rows, low), jnp.maximum(rows, high))
    return jnp.where(state.given.known[:, None], moved - rows, 0).reshape(x.shape)


@jax.jit
def _standardise(transport: Transport, x: Batch, cond: PyTree | None) -> _Standardised:
    given = transport.conditions.encode(cond, len(x))
    centre = transport.centre(given) if transport.centre else jnp.zeros((len(x), 1), x.dtype)
    rows = x.reshape(len(x), -1) - centre
    if transport.bias:
        rows -= transport.bias(given)
    if transport.class_shifts is not None:
        rows += transport.class_shifts[given.classes]
    modes = transport.modes.assign(rows) if transport.modes else jnp.zeros(len(x), int)
    z = scaling.encode(rows) if (scaling := _scaling(transport, modes)) else rows
    if transport.mode_shifts is not None and transport.transfers is not None:
        z += transport.mode_shifts[modes]
        modes = transfer(transport.transfers, given.classes, modes, z)
    return _Standardised(z, given, modes, centre)


def _scaling(transport: Transport, modes: Int[Array, " batch"]) -> Scaling | None:
    return transport.modes.scaling_of(modes) if transport.modes else transport.scaling


@jax.jit
def _match(marginals: Maps | None, z: Flat) -> Flat:
    return z if marginals is None else z + marginals(z.T).T


def _points(transport: Transport, state: _Standardised, shape: tuple[int, ...]) -> Points:
    code = transport.conditions.code(state.given)
    if transport.modes:
        of_mode = jax.nn.one_hot(state.modes, transport.modes.number, dtype=code.dtype)
        code = jnp.hstack([code, of_mode])
    return Points(state.z.reshape(shape), code if code.size else None)


def describe_data(data: Samples, spatial: bool) -> Transport:
    """Fits the parts that depend on the data alone. The result moves nothing yet."""
    x, cond = data
    rows, transport = x.reshape(len(x), -1), Transport(fit_conditions(cond))
    transport = transport._replace(bounds=np.stack([rows.min(axis=0), rows.max(axis=0)]))
    if spatial:
        return transport._replace(scaling=jax.tree.map(np.ravel, fit_scaling(x, spatial)))
    if cond is None:
        modes = fit_modes(residuals := rows)
    else:
        given = transport.conditions.encode(cond, len(x))
        classes, of_mode = len(transport.conditions.class_codes), np.zeros(())
        # Once the modes are known, their scatter no longer blurs the regression.
        for _ in range(_ROUNDS):
            centre = fit_centre(rows - of_mode, given, classes)
            if not (modes := fit_modes(residuals := rows - np.asarray(centre(given)))):
                break
            of_mode = np.asarray(modes.within.centre)[modes.assign(residuals)]
        transport = transport._replace(centre=centre)
    return transport._replace(modes=modes, scaling=None if modes else fit_scaling(residuals))


def fit(
    described: Transport,
    samples: Samples,
    data: Samples,
    stages: Sequence[Stage],
    *,
    axes: int,
    knots: int,
    spatial: bool,
    repeats: float,
    seed: Sequence[int],
    on_step: Callable[[int], object] = lambda directions: None,
) -> Transport:
    """Fits the other parts, each to the samples as the parts before it leave them.

    The affine map matches `axes` principal axes. An example occurs `repeats` times, on average.
    """
    transport, target = described, _standardise(described, *data)
    classes = len(described.conditions.class_codes)
    # In images, many differences that are each within their error add up to a visible one.
    tolerance = 0.0 if spatial else _TOLERANCE * np.sqrt(repeats)
    options = MapOptions(knots, not spatial or has_rare_mode(data[0]), tolerance)
    if described.centre and described.conditions.scaling:
        source = _standardise(described, *samples)
        errors = np.asarray(source.z - target.z.mean(axis=0)) * _units(described, target)
        transport = transport._replace(bias=fit_centre(errors, source.given, classes))
    if len(described.conditions.labels):
        transport = _with_class_shifts(transport, samples, target)
    if described.modes:
        source, count = _standardise(transport, *samples), described.modes.number
        ours, theirs = (jax.device_get(each) for each in (source, target))
        have, want = ((side.given.classes, side.modes) for side in (ours, theirs))
        transport = transport._replace(
            mode_shifts=fit_shifts((ours.z, ours.modes), (theirs.z, theirs.modes), count),
            transfers=fit_transfers(have, want, classes, count),
        )

    def marginals(z: Flat) -> Maps:
        return fit_maps(z.T, target.z.T, options._replace(adaptive=True))

    source = _standardise(transport, *samples)
    groups = ([np.asarray(s.given.classes), np.asarray(s.modes)] for s in (source, target))
    source = jax.tree.map(itemgetter(balanced(*groups)), source)
    first = marginals(source.z)
    forward = _points(transport, source._replace(z=_match(first, source.z)), samples[0].shape)
    backward, moved = _points(transport, target, data[0].shape), forward
    fitted: list[FittedStage] = []
    fitting = fit_stages(forward, backward, stages, seed, options=options, on_step=on_step)
    for stage, points in fitting:
        fitted, moved = [*fitted, stage], points
    z, goal = moved.x.reshape(source.z.shape), np.asarray(target.z)
    affine = fit_affine(np.asarray(z), goal, leading_axes(goal, axes))
    if not spatial:
        affine = affine.shrunk(1 / len(z) + repeats / len(goal))
    return transport._replace(
        first_marginals=first, stages=fitted, affine=affine, last_marginals=marginals(affine(z))
    )


def _with_class_shifts(transport: Transport, samples: Samples, target: _Standardised) -> Transport:
    """Compares standardised values, which neither outliers nor the modes' weights move much."""
    scale, classes = _units(transport, target), len(transport.conditions.labels)
    shifts = np.zeros((classes, len(scale)), np.float32)

    def by_class(side: _Standardised) -> tuple[np.ndarray, np.ndarray]:
        known = np.asarray(side.given.known)
        return np.asarray(side.z)[known], np.asarray(side.given.classes)[known]

    # A misplaced class first has samples in the wrong modes, and compressed ones.
    for _ in range(2 * _ROUNDS):
        source = _standardise(transport, *samples)
        shifts = shifts + scale * fit_shifts(by_class(source), by_class(target), classes)
        transport = transport._replace(class_shifts=shifts)
    return transport


def _units(transport: Transport, target: _Standardised) -> Float[np.ndarray, " size"]:
    """What a standardised unit is in the data's units, on average over the modes."""
    scaling = _scaling(transport, target.modes)
    assert scaling
    return np.broadcast_to(scaling.scale, target.z.shape).mean(axis=0)


def blank(
    described: Transport, cond: PyTree, stages: Sequence[Stage], axes: int, knots: int
) -> Transport:
    """Returns a transport of zeros that takes the FLOPs of a fitted one."""
    assert described.bounds is not None
    size, classes = described.bounds.shape[1], len(described.conditions.labels)
    modes = described.modes.number if described.modes else 0
    given = described.conditions.encode(jax.tree.map(lambda rows: rows[:1], cond), 1)
    code = described.conditions.code(given).shape[1] + modes

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros(shape, np.float32)

    return described._replace(
        bias=described.centre if described.conditions.scaling else None,
        class_shifts=zeros(classes, size) if classes else None,
        mode_shifts=zeros(modes, size) if modes else None,
        transfers=zeros(max(classes, 1), modes, modes) if modes else None,
        first_marginals=(still := Maps(zeros(size, knots), zeros(size, knots))),
        stages=[blank_stage(stage, code, knots) for stage in stages],
        affine=Affine(zeros(size), zeros(size, axes), zeros(axes, size)),
        last_marginals=still,
    )


# The type of each part, by its stored name.
_TYPES: dict[str, Any] = {
    "transport": Transport,
    "conditions": Conditions,
    "centre": Centre,
    "bias": Centre,
    "scaling": Scaling,
    "within": Scaling,
    "modes": Modes,
    "first_marginals": Maps,
    "last_marginals": Maps,
    "affine": Affine,
}


def to_params(part: Any) -> Any:
    if not hasattr(part, "_asdict"):
        return part
    return {name: to_params(each) for name, each in part._asdict().items() if each is not None}


def from_params(name: str, params: Any) -> Any:
    if not isinstance(params, dict):
        return params
    return _TYPES[name](**{key: from_params(key, each) for key, each in params.items()})
