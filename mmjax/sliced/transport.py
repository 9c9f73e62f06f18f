"""Optimal transport on a line: the target's quantile function after the source's CDF."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Projections: TypeAlias = Float[Array, "*lines points"]
Knots: TypeAlias = Float[Array, "*lines knots"]

_SORTERS = ThreadPoolExecutor(thread_name_prefix="sort")
_SORTED_AT_ONCE = 2**18
_UNROLLED = 64


class Maps(NamedTuple):
    """For each line, how far a point at each knot moves.

    The move is linear between knots, and constant beyond the outer ones.
    """

    knots: Knots
    moves: Knots

    def __call__(self, points: Projections) -> Projections:
        """Returns the move of each point."""
        low, high = self.knots[..., :-1], self.knots[..., 1:]
        # Narrower segments have no weight, and their slopes would overflow.
        slopes = jnp.diff(self.moves) / jnp.where(high - low > 1e-30, high - low, jnp.inf)

        # Every segment is added, with no search: that is 4 to 7 times faster than XLA's look-ups.
        def add(total: Projections, segment: tuple[Array, ...]) -> tuple[Projections, None]:
            low, high, slope = (value[..., None] for value in segment)
            return total + slope * (jnp.clip(points, low, high) - low), None

        segments = tuple(jnp.moveaxis(value, -1, 0) for value in (low, high, slopes))
        first = jnp.broadcast_to(self.moves[..., :1], points.shape)
        return jax.lax.scan(add, first, segments, unroll=_UNROLLED)[0]


def fit_maps(source: Projections, target: Projections, knots: int) -> Maps:
    """Matches quantiles of two sets of any sizes. With a knot for each source point it is exact."""
    if source.shape[-1] <= knots:
        edges = np.linspace(0, 1, source.shape[-1] + 1)
    else:
        # Closer together in the tails, where quantile functions bend.
        edges = (1 - np.cos(np.linspace(0, np.pi, knots + 1))) / 2
    levels = (edges[:-1] + edges[1:]) / 2
    return _match(_quantiles(source, levels), _quantiles(target, levels), np.diff(edges))


@jax.jit
def _match(source: Knots, target: Knots, masses: Float[np.ndarray, " knots"]) -> Maps:
    # A map can't part points that coincide, so they all go to the mean of their targets.
    tied = (source[..., :, None] == source[..., None, :]) * masses
    return Maps(source, jnp.sum(tied * target[..., None, :], -1) / tied.sum(-1) - source)


def _quantiles(points: Projections, levels: Float[np.ndarray, " knots"]) -> Knots:
    count = points.shape[-1]
    # Rounded, so that a level that falls on a point gives exactly that point, and ties show.
    fraction, below = np.modf(np.clip(levels * count - 0.5, 0, count - 1).round(6))
    ranks = np.minimum([below, below + 1], count - 1).astype(int)
    around = _order_statistics(points, ranks)
    low, high = around[..., 0, :], around[..., 1, :]
    return low + (high - low) * fraction.astype(points.dtype)


def _order_statistics(points: Projections, ranks: np.ndarray) -> Array | np.ndarray:
    """The only code that differs by device: on a CPU, NumPy sorts 30 times faster than XLA."""
    if isinstance(points, jax.core.Tracer) or jax.default_backend() != "cpu":
        return jnp.sort(points, stable=False)[..., ranks]
    lines = np.asarray(points).reshape(-1, points.shape[-1])
    parts = np.array_split(lines, min(1 + lines.size // _SORTED_AT_ONCE, len(lines)))
    found = _SORTERS.map(lambda part: np.sort(part)[:, ranks], parts)
    return np.concatenate(list(found)).reshape(*points.shape[:-1], *ranks.shape)
