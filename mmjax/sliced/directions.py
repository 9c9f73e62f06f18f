"""The random directions of a stage: orthonormal, and in windows that don't overlap.

The directions of one step are therefore orthogonal. Each 1-D transport can be applied in full
without disturbing the others, and the flow can't diverge.

Saved flows store only seeds, so the numbers drawn from a seed are part of the file format.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from mmjax.sliced.pyramid import Grid, Stage

_MAX_POOL_SIZE = 2**19
_CLASS_WEIGHT = 0.7


class Windows(NamedTuple):
    """The directions of one step, or of one of its windows."""

    bases: Float[Array, "*windows per_window window"]
    offsets: Float[Array, "*windows per_window classes"]
    cells: Int[Array, "*windows window"]


class Directions(NamedTuple):
    """Window w of step s projects the coordinates `cells[s, w]` on `bases[choices[s, w]]`.

    A window lists its cells in random order, so a small pool of bases gives many distinct
    directions. `offsets` are the directions' components along the class code.
    """

    bases: Float[Array | np.ndarray, "pool per_window window"]
    offsets: Float[Array | np.ndarray, "pool per_window classes"]
    choices: Int[Array | np.ndarray, "steps windows"]
    cells: Int[Array | np.ndarray, "steps windows window"]

    def of_step(self, number: int | Array) -> Windows:
        chosen = self.choices[number]
        parts = self.bases[chosen], self.offsets[chosen], self.cells[number]
        return Windows(*map(jnp.asarray, parts))

    def checksum(self) -> Float[np.ndarray, " 4"]:
        """A fingerprint that changes with the random stream, but hardly with rounding."""
        return np.array([np.ravel(part) @ np.cos(np.arange(np.size(part))) for part in self])


def draw_directions(seed: Sequence[int], stage: Stage, full: Grid, classes: int) -> Directions:
    """Draws a stage's directions for examples of the `full` grid."""
    # NumPy never changes RandomState's stream, so saved flows survive NumPy and JAX upgrades.
    random = np.random.RandomState(seed)
    (windows, per_window), size = stage.step_shape, math.prod(stage.window_shape)
    pool = min(stage.steps * windows, max(_MAX_POOL_SIZE // (per_window * size), 2))
    bases, triangles = np.linalg.qr(random.standard_normal((pool, size, per_window)))
    # LAPACK builds differ in the signs that they pick.
    bases *= np.sign(triangles.diagonal(axis1=1, axis2=2))[:, None]
    # A coarse cell sums many pixels, so the class component is scaled up to match it.
    weight = _CLASS_WEIGHT * math.sqrt(math.prod(full) / math.prod(stage.grid))
    return Directions(
        bases.mT.astype(np.float32),
        random.laplace(scale=weight, size=(pool, per_window, classes)).astype(np.float32),
        np.arange(stage.steps * windows, dtype=np.int32).reshape(-1, windows) % pool,
        np.stack([_draw_windows(random, stage) for _ in range(stage.steps)]),
    )


def _draw_windows(random: np.random.RandomState, stage: Stage) -> Int[np.ndarray, "windows window"]:
    """Chooses tiles of a randomly shifted tiling, which wraps around the edges."""
    (down, across), (height, width, _) = stage.tiling, stage.window_shape
    cells = np.arange(math.prod(stage.grid), dtype=np.int32).reshape(stage.grid)
    shifted = np.roll(cells, random.randint(stage.grid[:2]), (0, 1))
    covered = shifted[: down * height, : across * width]
    tiles = rearrange(covered, "(i h) (j w) c -> (i j) (h w c)", i=down, j=across)
    chosen = tiles[random.permutation(len(tiles))[: stage.step_shape[0]]]
    return np.take_along_axis(chosen, random.random(chosen.shape).argsort(), axis=1)
