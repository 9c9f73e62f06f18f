"""1-D optimal transport: the source's CDF, followed by the target's quantile function."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from mmjax.devices import collect, split_over

type Projections = Float[Array, "*lines points"]
type Knots = Float[Array | np.ndarray, "*lines knots"]

_SORTERS = ThreadPoolExecutor(thread_name_prefix="sort")
_SORTED_AT_ONCE = 2**18
_UNROLLED = 64
# Adaptive knots are chosen from this many candidate quantiles per knot.
_CANDIDATES_PER_KNOT = 16
_MIN_ADAPTIVE_KNOTS = 6
_EXTREME_POINTS = 3
# A point beyond the outermost quantile moves towards it by this fraction of the distance.
_PULL = 0.2


class Maps(NamedTuple):
    """Piecewise linear 1-D maps, one per direction: a point at `knots[i]` moves by `moves[i]`.

    The move is linear between knots, and constant beyond the outer knots.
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
        first = first.astype(jnp.result_type(points, slopes))
        return jax.lax.scan(add, first, segments, unroll=_UNROLLED)[0]


class MapOptions(NamedTuple):
    """How a 1-D map is fitted.

    Attributes:
        knots: The number of quantiles between which the map is linear.
        adaptive: Put the knots where the map bends, as at the gap before a rare mode. Otherwise the
            knots are at fixed quantile levels, which is less noisy.
        tolerance: A quantile moves only until it is within this many standard errors of the
            target's quantile, so that sampling noise causes little movement.
    """

    knots: int
    adaptive: bool = False
    tolerance: float = 0.0


def fit_maps(
    source: Projections,
    target: Projections,
    options: MapOptions,
    counts: tuple[int, int] | None = None,
) -> Maps:
    """Matches the quantiles of two sets of any sizes. It is exact with a knot per source point.

    `counts` are the sizes of the source and the target, if the arrays are padded beyond those.
    """
    sources, targets = counts or (source.shape[-1], target.shape[-1])
    adaptive = options.adaptive and _MIN_ADAPTIVE_KNOTS <= options.knots < sources
    candidates = options.knots * (_CANDIDATES_PER_KNOT if adaptive else 1)
    if sources <= candidates:
        edges = np.linspace(0, 1, sources + 1)
    else:
        # Closer together in the tails, where quantile functions bend.
        edges = (1 - np.cos(np.linspace(0, np.pi, candidates + 1))) / 2
    levels, masses = (edges[:-1] + edges[1:]) / 2, np.diff(edges)
    if adaptive:
        # The most extreme points are too noisy to be matched.
        lowest = min(_EXTREME_POINTS / min(sources, targets), 0.05)
        levels = np.clip(levels, lowest, 1 - lowest)
    error = np.sqrt(levels * (1 - levels) * (1 / sources + 1 / targets))
    bounds = _quantiles(target, targets, levels + options.tolerance * np.outer([-1, 1], error))
    points = _quantiles(source, sources, levels)
    if not adaptive:
        return _match(points, bounds, masses, len(levels))
    return _with_outlier_knots(_match(points, bounds, masses, options.knots - 2))


@jax.jit
def _with_outlier_knots(maps: Maps) -> Maps:
    """Adds two outer knots that pull outliers in. Otherwise an outlier would do a random walk."""
    knots, moves = maps
    span = knots[..., -1:] - knots[..., :1]
    return Maps(
        jnp.concatenate([knots[..., :1] - span, knots, knots[..., -1:] + span], axis=-1),
        jnp.concatenate([moves[..., :1] + _PULL * span, moves, moves[..., -1:] - _PULL * span], -1),
    )


@jax.jit(static_argnames="knots")
def _match(
    source: Knots,
    bounds: Float[Array | np.ndarray, "*lines 2 levels"],
    masses: Float[np.ndarray, " levels"],
    knots: int,
) -> Maps:
    def match(source: Knots, bounds: Knots) -> Maps:
        moves = _mean_of_ties(source, jnp.clip(source, *bounds) - source, masses)
        chosen = _choose_knots(source, moves, masses, knots)
        return Maps(source[chosen], moves[chosen])

    return Maps(*jnp.vectorize(match, signature="(n),(2,n)->(k),(k)")(source, bounds))


def _mean_of_ties(points: Knots, moves: Knots, masses: Knots) -> Knots:
    """Gives equal points the mean of their moves, since a map can't separate them."""
    runs = jnp.cumsum(jnp.diff(points, prepend=points[:1]) > 0)
    total, mass = (jax.ops.segment_sum(v, runs, len(runs)) for v in (moves * masses, masses))
    return total[runs] / mass[runs]


def _choose_knots(points: Knots, moves: Knots, masses: Knots, count: int) -> Int[Array, " count"]:
    """Chooses `count` knots greedily, each where interpolating between the others errs most.

    The knots therefore gather at the gaps between modes, however little mass lies beyond a gap.
    """
    indices, last = jnp.arange(len(points)), len(points) - 1
    if count == len(points):
        return indices

    def error(left: Array | int, right: Array | int) -> Knots:
        slope = (moves[right] - moves[left]) / jnp.maximum(points[right] - points[left], 1e-30)
        return jnp.abs(moves[left] + slope * (points - points[left]) - moves) * jnp.sqrt(masses)

    def add(number: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen, errors = state
        new = errors.argmax()
        left = jnp.where(chosen < new, chosen, 0).max()
        right = jnp.where(chosen > new, chosen, last).min()
        between = jnp.where(indices < new, error(left, new), error(new, right))
        errors = jnp.where((left < indices) & (indices < right), between, errors)
        return chosen.at[number].set(new), errors

    start = jnp.full(count, last).at[0].set(0), error(0, last)
    return jnp.sort(jax.lax.fori_loop(2, count, add, start)[0])


def _quantiles(points: Projections, count: int, levels: Float[np.ndarray, "*levels"]) -> Knots:
    # Rounded, so that a level that falls on a point gives exactly that point, and ties show.
    fraction, below = np.modf(np.clip(levels * count - 0.5, 0, count - 1).round(6))
    ranks = np.minimum([below, below + 1], count - 1).astype(int)
    around = _order_statistics(points, count, np.moveaxis(ranks, 0, -1))
    low, high = around[..., 0], around[..., 1]
    return low + (high - low) * fraction.astype(points.dtype)


def _order_statistics(points: Projections, count: int, ranks: np.ndarray) -> Array | np.ndarray:
    """Returns the sorted values at `ranks`. On a CPU, NumPy sorts 30 times faster than XLA."""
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
        # Reshard from points to directions, so that each device sorts whole rows.
        lines = jax.lax.with_sharding_constraint(lines, by_line)
    found = jnp.sort(lines[:, :count], stable=False)[:, ranks]
    return found.reshape(*points.shape[:-1], *ranks.shape)
