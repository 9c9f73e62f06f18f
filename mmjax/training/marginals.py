"""Marginals in bulk: solved in batches into a store that resumes, and read back as batches."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float, Int, PyTree

from mmjax.data.batches import shuffled
from mmjax.fields import Batch, BatchLike, bind, per_example
from mmjax.sampling.sampler import Sampler
from mmjax.solvers.integrate import trajectory
from mmjax.storage.marginal_store import MarginalStore
from mmjax.training.batching import equal_batch_size, map_batches
from mmjax.training.progress import progress_bar

# Where paths begin, and their conditions if they have any.
type Ends = tuple[BatchLike, PyTree | None]
type Paths = Float[np.ndarray, "times paths *shape"]
type Indices = Int[np.ndarray, " batch"]


def solve_paths(
    sampler: Sampler,
    ends: Ends,
    steps: Sequence[int],
    *,
    backwards: bool,
    batch_size: int,
    on_solved: Callable[[int], object] = lambda paths: None,
) -> Paths:
    """Returns the states at the grid's `steps`. A solve goes no further than the last of those.

    `ends` are the paths' data if `backwards`, and else their noise.
    """
    route = list(range(sampler.steps, min(steps) - 1, -1) if backwards else range(max(steps) + 1))
    kept, times = np.array([route.index(step) for step in steps]), sampler.grid[np.array(route)]

    def solve(x: Batch, cond: PyTree | None) -> Float[jax.Array, "batch times *shape"]:
        flow = bind(sampler.velocity, cond)
        states = trajectory(flow, x, times, sampler.solver) if len(route) > 1 else x[None]
        return states[kept].swapaxes(0, 1)

    batches = []
    for batch in map_batches(solve, *ends, batch_size=batch_size):
        batches.append(batch)
        on_solved(len(batch))
    return np.concatenate(batches).swapaxes(0, 1)


def fill_store(
    store: MarginalStore,
    sampler: Sampler,
    ends: Callable[[int, int], Ends],
    steps: Sequence[int],
    *,
    backwards: bool,
    batch_size: int,
) -> None:
    """Solves the paths that `store` lacks. `ends(start, stop)` gives where those begin."""
    # Whole chunks, and enough of them to fill a batch.
    block = store.chunk_paths * max(1, batch_size // store.chunk_paths)
    size = equal_batch_size(min(block, store.paths), batch_size)
    name = "backward marginals" if backwards else "forward marginals"
    with progress_bar(name, "paths", store.paths, store.filled) as bar:
        for start in range(store.filled, store.paths, block):
            chunk = ends(start, min(start + block, store.paths))
            paths = solve_paths(
                sampler, chunk, steps, backwards=backwards, batch_size=size, on_solved=bar.update
            )
            store.append(paths)
            _return_freed_memory()


def _return_freed_memory() -> None:
    """glibc keeps freed chunks in each thread's heap, so the process would grow with the data."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@dataclass(frozen=True)
class Marginals:
    """Paths at `times`, with each path's conditions if they have any.

    `columns` says where the store has each time or, if `interpolated`, the two ends.
    """

    store: MarginalStore
    times: Float[np.ndarray, " times"]
    columns: Int[np.ndarray, " columns"]
    interpolated: bool = False
    cond: PyTree | None = None

    def read(self, times: Indices, paths: Indices) -> Float[np.ndarray, "batch *shape"]:
        """Returns the state of each path at the matching one of `self.times`."""
        if not self.interpolated:
            return self.store.read(self.columns[times], paths)
        first, last = (self.store.read(np.full_like(paths, end), paths) for end in self.columns)
        t = per_example(self.times[times].astype(np.float32), first)
        return (1 - t) * first + t * last

    def cond_of(self, paths: Indices) -> PyTree | None:
        return jax.tree.map(lambda rows: np.asarray(rows)[paths], self.cond)

    def at(self, time: int, most: int) -> tuple[Float[np.ndarray, "paths *shape"], PyTree]:
        """Returns up to `most` paths at `self.times[time]`, and their conditions."""
        paths = np.arange(min(self.store.paths, most))
        return self.read(np.full_like(paths, time), paths), self.cond_of(paths)


@dataclass(frozen=True)
class MarginalBatches:
    """A shuffled stream for `train`: times, each side's states there, and then any conditions."""

    sides: Sequence[Marginals]
    seed: int

    def __call__(self, start: int, stop: int) -> tuple[PyTree, ...]:
        first, *others = self.sides
        positions = shuffled(self.seed, len(first.times) * first.store.paths, start, stop)
        times, paths = np.divmod(positions, first.store.paths)
        drawn = [(first, paths)]
        drawn += [(side, shuffled(self.seed, side.store.paths, start, stop)) for side in others]
        states = (side.read(times, paths) for side, paths in drawn)
        conditions = (side.cond_of(paths) for side, paths in drawn if side.cond is not None)
        return first.times[times].astype(np.float32), *states, *conditions
