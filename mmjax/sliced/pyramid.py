"""The stages of a flow, from coarse to fine, and the low-resolution spaces that they work in."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float32

# Height, width and channels. A row is one pixel with many channels.
type Grid = tuple[int, int, int]

_DIRECTIONS_PER_STEP = 256
# A longer stage is split into several stages, since a fit resumes only between stages.
_MAX_STEPS = 400
_COARSEST = 4
_WINDOWS = (7, 4, 2)
# A sweep is one direction for each dimension. A level takes full steps for up to one sweep per 30
# particles, and smaller steps beyond that, or it would overfit the particles' sampling noise.
_PARTICLES_PER_SWEEP = 30


class Stage(NamedTuple):
    """`steps` steps on images of `grid`, along directions that lie in squares of side `window`."""

    grid: Grid
    window: int
    steps: int
    step_size: float = 1.0

    @property
    def window_shape(self) -> Grid:
        height, width, channels = self.grid
        return min(self.window, height), min(self.window, width), channels

    @property
    def tiling(self) -> tuple[int, int]:
        """How many windows fit down and across."""
        return self.grid[0] // self.window_shape[0], self.grid[1] // self.window_shape[1]

    @property
    def step_shape(self) -> tuple[int, int]:
        """The number of windows in one step, and the number of directions in each window."""
        per_window = min(math.prod(self.window_shape), _DIRECTIONS_PER_STEP)
        return min(math.prod(self.tiling), _DIRECTIONS_PER_STEP // per_window), per_window

    @property
    def directions(self) -> int:
        return self.steps * math.prod(self.step_shape)


def as_grid(shape: tuple[int, ...]) -> Grid:
    return (shape[0], shape[1], math.prod(shape[2:])) if len(shape) > 1 else (1, 1, shape[0])


def grid_for(shape: tuple[int, ...], spatial: bool) -> Grid:
    """Returns an example's grid. Data that is not spatial is treated as one row."""
    return as_grid(shape) if spatial else (1, 1, math.prod(shape))


def schedule(
    grid: Grid, directions: int, particles: int, *, local: bool = True, pyramid: bool = True
) -> list[Stage]:
    """Divides about `directions` directions among doubling resolutions and shrinking windows."""
    grids = [grid]
    while pyramid and max(grids[0][:2]) > _COARSEST:
        grids.insert(0, (-(-grids[0][0] // 2), -(-grids[0][1] // 2), grid[2]))
    # Coarse levels decide the shapes, so they get more directions per dimension.
    weights = [math.prod(level) ** 0.75 for level in grids]
    stages = []
    for level, weight in zip(grids, weights, strict=True):
        windows = (_WINDOWS if level == grid else _WINDOWS[:-1]) if local else (max(level),)
        stages += level_stages(level, windows, directions * weight / sum(weights), particles)
    return stages


def level_stages(
    grid: Grid, windows: Sequence[int], directions: float, particles: int
) -> list[Stage]:
    """Returns the stages of one resolution. A window gets directions in proportion to its side."""
    sides = list(dict.fromkeys(min(window, max(grid[:2])) for window in windows))
    step_size = min(1, particles / _PARTICLES_PER_SWEEP * math.prod(grid) / directions)
    stages = []
    for side in sides:
        stage = Stage(grid, side, 1, step_size)
        steps = max(1, round(directions * side / sum(sides) / stage.directions))
        parts = -(-steps // _MAX_STEPS)
        stages += [stage._replace(steps=steps // parts)] * parts
    return stages


@cache
def upsampler(size: int, coarse: int) -> Float32[np.ndarray, "size coarse"]:
    """Returns the orthonormal matrix that is nearest to Lanczos-5 upsampling.

    Its transpose maps an image to the coarse space. Projections and moves in that space equal those
    along the upsampled directions at full size, and cost far less.
    """
    offsets = (np.arange(size)[:, None] + 0.5) * coarse / size - 0.5 - np.arange(coarse)
    kernel = np.sinc(offsets) * np.sinc(offsets / 5) * (np.abs(offsets) < 5)
    left, _, right = np.linalg.svd(kernel / kernel.sum(1, keepdims=True), full_matrices=False)
    return (left @ right).astype(np.float32)
