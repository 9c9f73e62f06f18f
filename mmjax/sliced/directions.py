"""The random directions of a stage: orthonormal, in windows that don't overlap.

So the directions of one step never disturb each other. Each can be transported all the way, and
nothing can diverge.

Saved flows hold seeds, so what is drawn from a seed is part of the stored format.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jaxtyping import Array, Float, Int

from mmjax.sliced.pyramid import Grid, Stage

_POOL_NUMBERS = 2**19
_CLASS_WEIGHT = 0.7


class Windows(NamedTuple):
    """The directions of one step, or of one of its windows."""

    bases: Float[Array, "*windows each window"]
    offsets: Float[Array, "*windows each classes"]
    cells: Int[Array, "*windows window"]


class Directions(NamedTuple):
    """Window w of step s applies `bases[choices[s, w]]` to the coordinates `cells[s, w]`.

    A window lists its cells in random order, so a small pool of bases gives ever new directions.
    `offsets` are the directions' components along a one-hot class.
    """

    bases: Float[Array | np.ndarray, "pool each window"]
    offsets: Float[Array | np.ndarray, "pool each classes"]
    choices: Int[Array | np.ndarray, "steps windows"]
    cells: Int[Array | np.ndarray, "steps windows window"]

    def of_step(self, number: int | Array) -> Windows:
        chosen = self.choices[number]
        parts = self.bases[chosen], self.offsets[chosen], self.cells[number]
        return Windows(*map(jnp.asarray, parts))

    def checksum(self) -> Float[np.ndarray, " 4"]:
        """Changes with the random stream, and hardly with rounding."""
        return np.array([np.ravel(part) @ np.cos(np.arange(np.size(part))) for part in self])


def draw_directions(seed: Sequence[int], stage: Stage, full: Grid, classes: int) -> Directions:
    """Draws a stage's directions for examples of the `full` grid."""
    # NumPy freezes the stream of RandomState, so saved flows outlive its upgrades and JAX's.
    random = np.random.RandomState(seed)
    (windows, each), size = stage.lines, math.prod(stage.window_shape)
    pool = min(stage.steps * windows, max(_POOL_NUMBERS // (each * size), 2))
    bases, triangles = np.linalg.qr(random.standard_normal((pool, size, each)))
    # LAPACK builds differ in the signs that they pick.
    bases *= np.sign(triangles.diagonal(axis1=1, axis2=2))[:, None]
    # A coarse cell sums many pixels, and a class must weigh as much beside it.
    weight = _CLASS_WEIGHT * math.sqrt(math.prod(full) / math.prod(stage.grid))
    return Directions(
        bases.mT.astype(np.float32),
        random.laplace(scale=weight, size=(pool, each, classes)).astype(np.float32),
        np.arange(stage.steps * windows, dtype=np.int32).reshape(-1, windows) % pool,
        np.stack([_draw_windows(random, stage) for _ in range(stage.steps)]),
    )


def _draw_windows(random: np.random.RandomState, stage: Stage) -> Int[np.ndarray, "windows window"]:
    """Chooses tiles of a tiling that is shifted at random, and wraps round the edges."""
    (down, across), (height, width, _) = stage.tiling, stage.window_shape
    cells = np.arange(math.prod(stage.grid), dtype=np.int32).reshape(stage.grid)
    cells = np.roll(cells, random.randint(stage.grid[:2]), (0, 1))[
        : down * height, : across * width
    ]
    tiles = rearrange(cells, "(i h) (j w) c -> (i j) (h w c)", i=down, j=across)
    chosen = tiles[random.permutation(len(tiles))[: stage.lines[0]]]
    return np.take_along_axis(chosen, random.random(chosen.shape).argsort(), axis=1)
