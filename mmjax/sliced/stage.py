"""One stage of a flow: fitted by moving particles towards data, then replayed on other points."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mmjax.devices import collect, padded_rows, round_up_to_devices, spread
from mmjax.fields import Batch
from mmjax.sliced.directions import Directions, Windows, draw_directions
from mmjax.sliced.pyramid import Stage, as_grid, upsampler
from mmjax.sliced.transport import MapOptions, Maps, fit_maps

# Points in a stage's own space. A row for each coordinate, so that windows are whole rows.
Cells: TypeAlias = Float[Array, "cells points"]
Lines: TypeAlias = Float[Array, "*windows each points"]
Code: TypeAlias = Int[Array, " points"] | Float[Array, "points code"]
Freedom: TypeAlias = Float[Array, " cells"] | None

# A coarse cell that is mostly known would need huge moves of its few other pixels.
_LEAST_FREEDOM = 0.3


class Points(NamedTuple):
    """Examples, with conditions that never move: a class each, or a code of any conditions."""

    x: Batch
    classes: Code | None = None


class FittedStage(eqx.Module):
    """A fitted stage. `known` marks the coordinates that are conditions, if any are."""

    stage: Stage = eqx.field(static=True)
    seed: tuple[int, ...] = eqx.field(static=True)
    directions: Directions
    maps: Maps
    known: Bool[ArrayLike, "*shape"] | None = None

    def __call__(self, points: Points) -> Points:
        return points._replace(
            x=_replay(points, self.stage, self.directions, self.maps, self.known)
        )


def fit_stage(
    particles: Points,
    data: Points,
    stage: Stage,
    seed: Sequence[int],
    *,
    options: MapOptions,
    known: Bool[ArrayLike, "*shape"] | None = None,
    on_step: Callable[[int], object] = lambda directions: None,
) -> tuple[FittedStage, Points]:
    """Returns the fitted stage, and where it has taken the particles. It uses all devices."""
    directions = draw_directions(seed, stage, as_grid(data.x.shape[1:]), _code_length(data.classes))
    freedom = _freedom(known, stage)
    counts = len(particles.x), len(data.x)
    moving, fixed = _on_all_devices(particles), _on_all_devices(data)
    z, target, steps = _descend(moving.x, stage), _descend(fixed.x, stage), []
    for number in range(stage.steps):
        windows = directions.of_step(number)
        lines = _project(z, moving.classes, windows)
        maps = fit_maps(lines, _project(target, fixed.classes, windows), options, counts)
        maps = Maps(np.asarray(maps.knots), stage.step_size * np.asarray(maps.moves))
        z = _move_many(z, freedom, windows, maps, lines)
        steps.append(maps)
        on_step(stage.directions // stage.steps)
    record = jax.device_put(jax.tree.map(lambda *parts: np.stack(parts), *steps))
    leg = FittedStage(stage, tuple(seed), jax.device_put(directions), record, known)
    moved = _ascend(moving.x, z, stage, known)
    if jax.device_count() > 1:
        moved = jnp.asarray(collect(moved)[: counts[0]])
    return leg, particles._replace(x=moved)


def _code_length(classes: Code | None) -> int:
    if classes is None:
        return 0
    return int(classes.max()) + 1 if classes.ndim == 1 else classes.shape[1]


def _on_all_devices(points: Points) -> Points:
    if jax.device_count() == 1:
        return points
    return spread(padded_rows(points, 0, round_up_to_devices(len(points.x))))


def blank_stage(stage: Stage, classes: int, knots: int) -> FittedStage:
    """Returns a stage that moves nothing, and takes the arithmetic of a fitted one."""
    (windows, each), size = stage.lines, math.prod(stage.window_shape)
    directions = Directions(
        jnp.zeros((1, each, size)),
        jnp.zeros((1, each, classes)),
        jnp.zeros((stage.steps, windows), int),
        jnp.zeros((stage.steps, windows, size), int),
    )
    still = jnp.zeros((stage.steps, windows, each, knots))
    return FittedStage(stage, (), directions, Maps(still, still))


@partial(jax.jit, static_argnames="stage")
def _replay(
    points: Points,
    stage: Stage,
    directions: Directions,
    record: Maps,
    known: Bool[Array, "*shape"] | None,
) -> Batch:
    freedom = _freedom(known, stage)

    def step(z: Cells, numbered: tuple[Int[Array, ""], Maps]) -> tuple[Cells, None]:
        number, maps = numbered
        windows = directions.of_step(number)
        return _move(z, freedom, windows, maps, _project(z, points.classes, windows)), None

    z, _ = jax.lax.scan(step, _descend(points.x, stage), (jnp.arange(stage.steps), record))
    return _ascend(points.x, z, stage, known)


@jax.jit
def _project(z: Cells, classes: Code | None, windows: Windows) -> Lines:
    lines = jnp.matmul(windows.bases, z[windows.cells], precision="highest")
    if classes is None:
        return lines
    code = jax.nn.one_hot(classes, windows.offsets.shape[-1]) if classes.ndim == 1 else classes
    return lines + windows.offsets @ code.T


def _move(z: Cells, freedom: Freedom, windows: Windows, maps: Maps, lines: Lines) -> Cells:
    back = windows.bases.mT * (1 if freedom is None else freedom[windows.cells][..., None])
    return z.at[windows.cells].add(back @ maps(lines), unique_indices=True)


@partial(jax.jit, donate_argnums=0)
def _move_many(z: Cells, freedom: Freedom, windows: Windows, maps: Maps, lines: Lines) -> Cells:
    """Window by window, so that the moves of many particles stay in the processor's cache."""
    each = windows, maps, lines
    return jax.lax.scan(lambda z, window: (_move(z, freedom, *window), None), z, each)[0]


@partial(jax.jit, static_argnames="stage")
def _descend(x: Batch, stage: Stage) -> Cells:
    if not _at_full_size(x.shape[1:], stage):
        x = x.reshape(len(x), *as_grid(x.shape[1:]))
        down, across = _upsamplers(x.shape[1:], stage)
        x = jnp.einsum("nhwc,hi,wj->nijc", x, down, across, precision="highest")
    return x.reshape(len(x), -1).T


@partial(jax.jit, static_argnames="stage")
def _ascend(x: Batch, z: Cells, stage: Stage, known: Bool[Array, "*shape"] | None) -> Batch:
    """Adds to `x` the moves that have taken it to `z`."""
    if _at_full_size(x.shape[1:], stage):
        return z.T.reshape(x.shape)
    moves = z - _descend(x, stage)
    if (freedom := _freedom(known, stage)) is not None:
        moves /= jnp.maximum(freedom, _LEAST_FREEDOM)[:, None]
    down, across = _upsamplers(as_grid(x.shape[1:]), stage)
    moves = jnp.einsum("ijcn,hi,wj->nhwc", moves.reshape(*stage.grid, -1), down, across)
    moved = x + moves.reshape(x.shape)
    return moved if known is None else jnp.where(known, x, moved)


def _freedom(known: Bool[ArrayLike, "*shape"] | None, stage: Stage) -> Freedom:
    """Returns the share of a cell's move that its unknown pixels can make."""
    if known is None:
        return None
    free = jnp.logical_not(known).reshape(as_grid(np.shape(known))).astype(float)
    if _at_full_size(free.shape, stage):
        return free.ravel()
    down, across = _upsamplers(free.shape, stage)
    share = jnp.einsum("hwc,hi,wj->ijc", free, down**2, across**2).ravel()
    return jnp.where(share < _LEAST_FREEDOM, 0, share)


def _at_full_size(shape: tuple[int, ...], stage: Stage) -> bool:
    return math.prod(shape) == math.prod(stage.grid)


def _upsamplers(grid: tuple[int, ...], stage: Stage) -> tuple[np.ndarray, np.ndarray]:
    return upsampler(grid[0], stage.grid[0]), upsampler(grid[1], stage.grid[1])
