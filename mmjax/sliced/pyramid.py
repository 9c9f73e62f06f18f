"""The stages of a flow, from coarse to fine, and the low-resolution spaces that they work in."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np
from jaxtyping import Float32

# Height, width and channels. A row is one pixel with many channels.
Grid: TypeAlias = tuple[int, int, int]

_DIRECTIONS_A_STEP = 256
# A longer stage is fitted in several parts, which are the units of resuming.
_MOST_STEPS = 400
_COARSEST = 4
_WINDOWS = (7, 4, 2)
# A sweep is as many directions as a level has dimensions. Too many full steps fit the particles'
# own accidents, which ruins new samples. Beyond this limit, steps shrink in proportion.
_PARTICLES_A_SWEEP = 30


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
    def lines(self) -> tuple[int, int]:
        """The windows of one step, and the directions in each."""
        each = min(math.prod(self.window_shape), _DIRECTIONS_A_STEP)
        return min(math.prod(self.tiling), _DIRECTIONS_A_STEP // each), each

    @property
    def directions(self) -> int:
        return self.steps * math.prod(self.lines)


def as_grid(shape: tuple[int, ...]) -> Grid:
    return (shape[0], shape[1], math.prod(shape[2:])) if len(shape) > 1 else (1, 1, shape[0])


def grid_for(shape: tuple[int, ...], spatial: bool) -> Grid:
    """Windows and coarse levels suit only data whose neighbours are alike. Other data is a row."""
    return as_grid(shape) if spatial else (1, 1, math.prod(shape))


def plan(
    grid: Grid, directions: int, particles: int, *, local: bool = True, pyramid: bool = True
) -> list[Stage]:
    """Shares about that many directions among resolutions that double and windows that shrink."""
    grids = [grid]
    while pyramid and max(grids[0][:2]) > _COARSEST:
        grids.insert(0, (-(-grids[0][0] // 2), -(-grids[0][1] // 2), grid[2]))
    # Coarse levels have few dimensions but decide the shapes, so they get more for each.
    weights = [math.prod(level) ** 0.75 for level in grids]
    stages = []
    for level, weight in zip(grids, weights, strict=True):
        windows = (_WINDOWS if level == grid else _WINDOWS[:-1]) if local else (max(level),)
        stages += level_stages(level, windows, directions * weight / sum(weights), particles)
    return stages


def level_stages(
    grid: Grid, windows: Sequence[int], directions: float, particles: int
) -> list[Stage]:
    """Returns the stages of one resolution. A window's share is in proportion to its side."""
    sides = list(dict.fromkeys(min(window, max(grid[:2])) for window in windows))
    step_size = min(1, particles / _PARTICLES_A_SWEEP * math.prod(grid) / directions)
    stages = []
    for side in sides:
        stage = Stage(grid, side, 1, step_size)
        steps = max(1, round(directions * side / sum(sides) / stage.directions))
        parts = -(-steps // _MOST_STEPS)
        stages += [stage._replace(steps=steps // parts)] * parts
    return stages


@cache
def upsampler(size: int, coarse: int) -> Float32[np.ndarray, "size coarse"]:
    """Lanczos-5 upsampling, made orthonormal with the least change.

    Its transpose then takes an image to the coarse space, where projections and moves are the
    same as those of the upsampled directions at full size, and far cheaper.
    """
    offsets = (np.arange(size)[:, None] + 0.5) * coarse / size - 0.5 - np.arange(coarse)
    kernel = np.sinc(offsets) * np.sinc(offsets / 5) * (np.abs(offsets) < 5)
    left, _, right = np.linalg.svd(kernel / kernel.sum(1, keepdims=True), full_matrices=False)
    return (left @ right).astype(np.float32)
