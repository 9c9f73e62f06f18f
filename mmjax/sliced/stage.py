"""The stages of a sliced flow: fitted by moving particles to the data, then applied to others."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mmjax.devices import collect, padded_rows, round_up_to_devices, spread
from mmjax.errors import UserError
from mmjax.fields import Batch, Params
from mmjax.sliced.directions import Directions, Windows, draw_directions
from mmjax.sliced.pyramid import Stage, as_grid, upsampler
from mmjax.sliced.transport import MapOptions, Maps, fit_maps

# Points at a stage's resolution, with one row per coordinate, so that a window is a set of rows.
type Cells = Float[Array, "cells points"]
type Lines = Float[Array, "*windows per_window points"]
type Code = Int[Array, " points"] | Float[Array, "points code"]
type FreeFraction = Float[Array, " cells"] | None

# A coarse cell with a smaller unknown fraction stays fixed, or its free pixels would move too far.
_MIN_FREE_FRACTION = 0.3


class Points(NamedTuple):
    """Examples `x` with their conditions, which never move: class indices, or condition codes."""

    x: Batch
    classes: Code | None = None


class FittedStage(eqx.Module):
    """A stage with its fitted 1-D maps. `known` marks any coordinates that are conditions."""

    stage: Stage = eqx.field(static=True)
    seed: tuple[int, ...] = eqx.field(static=True)
    directions: Directions
    maps: Maps
    known: Bool[ArrayLike, "*shape"] | None = None

    def __call__(self, points: Points) -> Points:
        x = _apply(points, self.stage, self.directions, self.maps, self.known)
        return points._replace(x=x)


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
    """Fits one stage on all devices. Returns the stage, and the particles that it has moved."""
    directions = draw_directions(seed, stage, as_grid(data.x.shape[1:]), _code_length(data.classes))
    free = _free_fraction(known, stage)
    counts = len(particles.x), len(data.x)
    moving, fixed = _on_all_devices(particles), _on_all_devices(data)
    z, target, steps = _downsample(moving.x, stage), _downsample(fixed.x, stage), []
    for number in range(stage.steps):
        windows = directions.of_step(number)
        lines = _project(z, moving.classes, windows)
        maps = fit_maps(lines, _project(target, fixed.classes, windows), options, counts)
        maps = Maps(np.asarray(maps.knots), stage.step_size * np.asarray(maps.moves))
        z = _move_many(z, free, windows, maps, lines)
        steps.append(maps)
        on_step(stage.directions // stage.steps)
    all_maps = jax.device_put(jax.tree.map(lambda *parts: np.stack(parts), *steps))
    fitted = FittedStage(stage, tuple(seed), jax.device_put(directions), all_maps, known)
    moved = _add_move(moving.x, z, stage, known)
    if jax.device_count() > 1:
        moved = jnp.asarray(collect(moved)[: counts[0]])
    return fitted, particles._replace(x=moved)


def fit_stages(
    particles: Points,
    data: Points,
    stages: Sequence[Stage],
    seed: Sequence[int],
    *,
    start: int = 0,
    after: Callable[[Points], Points] = lambda points: points,
    **options: Any,
) -> Iterator[tuple[FittedStage, Points]]:
    """Yields what `fit_stage` returns, for each stage from number `start` on.

    `after` acts on the particles after each stage. `options` are those of `fit_stage`.
    """
    for number in range(start, len(stages)):
        fitted, particles = fit_stage(particles, data, stages[number], (*seed, number), **options)
        yield fitted, (particles := after(particles))


def _code_length(classes: Code | None) -> int:
    if classes is None:
        return 0
    return int(classes.max()) + 1 if classes.ndim == 1 else classes.shape[1]


def _on_all_devices(points: Points) -> Points:
    if jax.device_count() == 1:
        return points
    return spread(padded_rows(points, 0, round_up_to_devices(len(points.x))))


def blank_stage(stage: Stage, classes: int, knots: int) -> FittedStage:
    """Returns a stage that moves nothing, and costs the same FLOPs as a fitted stage."""
    (windows, per_window), size = stage.step_shape, math.prod(stage.window_shape)
    directions = Directions(
        jnp.zeros((1, per_window, size)),
        jnp.zeros((1, per_window, classes)),
        jnp.zeros((stage.steps, windows), int),
        jnp.zeros((stage.steps, windows, size), int),
    )
    zeros = jnp.zeros((stage.steps, windows, per_window, knots))
    return FittedStage(stage, (), directions, Maps(zeros, zeros))


@partial(jax.jit, static_argnames="stage")
def _apply(
    points: Points,
    stage: Stage,
    directions: Directions,
    all_maps: Maps,
    known: Bool[Array, "*shape"] | None,
) -> Batch:
    free = _free_fraction(known, stage)

    def step(z: Cells, numbered: tuple[Int[Array, ""], Maps]) -> tuple[Cells, None]:
        number, maps = numbered
        windows = directions.of_step(number)
        return _move(z, free, windows, maps, _project(z, points.classes, windows)), None

    z, _ = jax.lax.scan(step, _downsample(points.x, stage), (jnp.arange(stage.steps), all_maps))
    return _add_move(points.x, z, stage, known)


@jax.jit
def _project(z: Cells, classes: Code | None, windows: Windows) -> Lines:
    lines = jnp.matmul(windows.bases, z[windows.cells], precision="highest")
    if classes is None:
        return lines
    code = jax.nn.one_hot(classes, windows.offsets.shape[-1]) if classes.ndim == 1 else classes
    return lines + windows.offsets @ code.T


def _move(z: Cells, free: FreeFraction, windows: Windows, maps: Maps, lines: Lines) -> Cells:
    back = windows.bases.mT * (1 if free is None else free[windows.cells][..., None])
    return z.at[windows.cells].add(back @ maps(lines), unique_indices=True)


@partial(jax.jit, donate_argnums=0)
def _move_many(z: Cells, free: FreeFraction, windows: Windows, maps: Maps, lines: Lines) -> Cells:
    """`_move`, one window at a time, so that many particles' moves stay in the CPU's cache."""
    each = windows, maps, lines
    return jax.lax.scan(lambda z, window: (_move(z, free, *window), None), z, each)[0]


@partial(jax.jit, static_argnames="stage")
def _downsample(x: Batch, stage: Stage) -> Cells:
    if not _at_full_size(x.shape[1:], stage):
        x = x.reshape(len(x), *as_grid(x.shape[1:]))
        down, across = _upsamplers(x.shape[1:], stage)
        x = jnp.einsum("nhwc,hi,wj->nijc", x, down, across, precision="highest")
    return x.reshape(len(x), -1).T


@partial(jax.jit, static_argnames="stage")
def _add_move(x: Batch, z: Cells, stage: Stage, known: Bool[Array, "*shape"] | None) -> Batch:
    """Upsamples the move from `x` to `z`, which is at the stage's resolution, and adds it."""
    if _at_full_size(x.shape[1:], stage):
        return z.T.reshape(x.shape)
    moves = z - _downsample(x, stage)
    if (free := _free_fraction(known, stage)) is not None:
        moves /= jnp.maximum(free, _MIN_FREE_FRACTION)[:, None]
    down, across = _upsamplers(as_grid(x.shape[1:]), stage)
    moves = jnp.einsum("ijcn,hi,wj->nhwc", moves.reshape(*stage.grid, -1), down, across)
    moved = x + moves.reshape(x.shape)
    return moved if known is None else jnp.where(known, x, moved)


def _free_fraction(known: Bool[ArrayLike, "*shape"] | None, stage: Stage) -> FreeFraction:
    """Returns the fraction of each cell's move that its unknown pixels can make."""
    if known is None:
        return None
    unknown = jnp.logical_not(known).reshape(as_grid(np.shape(known))).astype(float)
    if _at_full_size(unknown.shape, stage):
        return unknown.ravel()
    down, across = _upsamplers(unknown.shape, stage)
    fraction = jnp.einsum("hwc,hi,wj->ijc", unknown, down**2, across**2).ravel()
    return jnp.where(fraction < _MIN_FREE_FRACTION, 0, fraction)


def _at_full_size(shape: tuple[int, ...], stage: Stage) -> bool:
    return math.prod(shape) == math.prod(stage.grid)


def _upsamplers(grid: tuple[int, ...], stage: Stage) -> tuple[np.ndarray, np.ndarray]:
    return upsampler(grid[0], stage.grid[0]), upsampler(grid[1], stage.grid[1])


def stages_to_params(stages: Sequence[FittedStage], shape: tuple[int, ...]) -> Params:
    """`shape` is that of an example. "legs" is the stored name of the stages."""
    described = [
        each.stage._asdict()
        | {
            "seed": each.seed,
            "classes": np.shape(each.directions.offsets)[-1],
            "checksum": each.directions.checksum().tolist(),
        }
        for each in stages
    ]
    maps = {str(number): each.maps._asdict() for number, each in enumerate(stages)}
    return {"shape": shape, "legs": described, "maps": maps}


def stages_from_params(
    params: Params, known: Bool[ArrayLike, "*shape"] | None = None
) -> list[FittedStage]:
    full, stages = as_grid(params["shape"]), []
    for number, each in enumerate(params["legs"]):
        stage = Stage(as_grid(each["grid"]), each["window"], each["steps"], each["step_size"])
        directions = draw_directions(each["seed"], stage, full, each["classes"])
        if not np.allclose(directions.checksum(), each["checksum"], rtol=1e-6, atol=1e-3):
            raise UserError(
                "The seeds of this sliced flow no longer give the directions that it was fitted "
                "with. Load it with the versions of mmjax and NumPy that saved it, or fit it again."
            )
        directions, maps = jax.device_put((directions, Maps(**params["maps"][str(number)])))
        stages.append(FittedStage(stage, tuple(each["seed"]), directions, maps, known))
    return stages
