"""Marginals in bulk: solved in batches into a store that resumes, and read back as batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float

from mmjax.data.batches import shuffled
from mmjax.fields import Batch, bind
from mmjax.fitting.bulk import even_batch_size, map_batches
from mmjax.fitting.progress import progress_bar
from mmjax.flows.integrate import trajectory
from mmjax.sampling.sampler import Sampler
from mmjax.storage.marginal_store import MarginalStore


def fill_store(
    store: MarginalStore,
    sampler: Sampler,
    origins: Callable[[int, int], Float[np.ndarray, "paths *shape"]],
    steps: Sequence[int],
    *,
    backwards: bool,
    batch_size: int,
) -> None:
    """Solves the paths that `store` lacks, and keeps their states at the grid's `steps`.

    `origins(start, stop)` gives those paths' data if `backwards`, and else their noise. A solve
    goes no further than the last time that is kept.
    """
    route = list(range(sampler.steps, min(steps) - 1, -1) if backwards else range(max(steps) + 1))
    kept = np.array([route.index(step) for step in steps])
    flow, times = bind(sampler.velocity, None), sampler.grid[np.array(route)]

    def solve(x: Batch) -> Float[jax.Array, "batch times *shape"]:
        states = trajectory(flow, x, times, sampler.solver) if len(route) > 1 else x[None]
        return states[kept].swapaxes(0, 1)

    size = even_batch_size(min(store.chunk_paths, store.paths), batch_size)
    name = "backward marginals" if backwards else "forward marginals"
    with progress_bar(name, "paths", store.paths, store.filled) as bar:
        for start in range(store.filled, store.paths, store.chunk_paths):
            chunk = origins(start, min(start + store.chunk_paths, store.paths))
            states = np.concatenate(list(map_batches(solve, chunk, batch_size=size)))
            store.append(states.swapaxes(0, 1))
            bar.update(len(chunk))


@dataclass(frozen=True)
class MarginalBatches:
    """A shuffled stream of (times, states of each store at those times), for `train`."""

    stores: Sequence[MarginalStore]
    times: Float[np.ndarray, " times"]
    seed: int

    def __call__(self, start: int, stop: int) -> tuple[np.ndarray, ...]:
        first, *others = self.stores
        positions = shuffled(self.seed, len(self.times) * first.paths, start, stop)
        times, paths = np.divmod(positions, first.paths)
        states = [first.read(times, paths)]
        states += [s.read(times, shuffled(self.seed, s.paths, start, stop)) for s in others]
        return self.times[times].astype(np.float32), *states
