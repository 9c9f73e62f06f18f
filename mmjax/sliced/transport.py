"""Optimal transport on a line: the target's quantile function after the source's CDF."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from mmjax.devices import collect, split_over

Projections: TypeAlias = Float[Array, "*lines points"]
Knots: TypeAlias = Float[Array | np.ndarray, "*lines knots"]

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


def fit_maps(
    source: Projections, target: Projections, knots: int, counts: tuple[int, int] | None = None
) -> Maps:
    """Matches quantiles of two sets of any sizes. With a knot for each source point it is exact.

    Points beyond the two `counts` are padding.
    """
    sources, targets = counts or (source.shape[-1], target.shape[-1])
    if sources <= knots:
        edges = np.linspace(0, 1, sources + 1)
    else:
        # Closer together in the tails, where quantile functions bend.
        edges = (1 - np.cos(np.linspace(0, np.pi, knots + 1))) / 2
    levels = (edges[:-1] + edges[1:]) / 2
    quantiles = _quantiles(source, sources, levels), _quantiles(target, targets, levels)
    return _match(*quantiles, np.diff(edges))


@jax.jit
def _match(source: Knots, target: Knots, masses: Float[np.ndarray, " knots"]) -> Maps:
    # A map can't part points that coincide, so they all go to the mean of their targets.
    tied = (source[..., :, None] == source[..., None, :]) * masses
    return Maps(source, jnp.sum(tied * target[..., None, :], -1) / tied.sum(-1) - source)


def _quantiles(points: Projections, count: int, levels: Float[np.ndarray, " knots"]) -> Knots:
    # Rounded, so that a level that falls on a point gives exactly that point, and ties show.
    fraction, below = np.modf(np.clip(levels * count - 0.5, 0, count - 1).round(6))
    ranks = np.minimum([below, below + 1], count - 1).astype(int)
    around = _order_statistics(points, count, ranks)
    low, high = around[..., 0, :], around[..., 1, :]
    return low + (high - low) * fraction.astype(points.dtype)


def _order_statistics(points: Projections, count: int, ranks: np.ndarray) -> Array | np.ndarray:
    """The only code that differs by device: on a CPU, NumPy sorts 30 times faster than XLA."""
    if isinstance(points, jax.core.Tracer):
        return _sort_and_pick(points, count, ranks)
    if isinstance(points, jax.Array) and len(points.devices()) > 1:
        devices = points.sharding.mesh.devices.ravel()  # type: ignore[attr-defined]
        return collect(_sort_and_pick(points, count, ranks, split_over(devices)))
    if jax.default_backend() != "cpu":
        return _sort_and_pick(points, count, ranks)
    lines = np.asarray(points).reshape(-1, points.shape[-1])[:, :count]
    parts = np.array_split(lines, min(1 + lines.size // _SORTED_AT_ONCE, len(lines)))
    found = _SORTERS.map(lambda part: np.sort(part)[:, ranks], parts)
    return np.concatenate(list(found)).reshape(*points.shape[:-1], *ranks.shape)


@jax.jit(static_argnames=("count", "by_line"))
def _sort_and_pick(
    points: Projections, count: int, ranks: np.ndarray, by_line: NamedSharding | None = None
) -> Array:
    lines = points.reshape(-1, points.shape[-1])
    if by_line:
        # From some points of every line on each device, to all points of some lines.
        lines = jax.lax.with_sharding_constraint(lines, by_line)
    found = jnp.sort(lines[:, :count], stable=False)[:, ranks]
    return found.reshape(*points.shape[:-1], *ranks.shape)
