"""The transport within a cost: as many directions as the budget buys and the data supports."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from mmjax.correctors import transport
from mmjax.correctors.transport import Transport
from mmjax.evaluation.examples import Examples
from mmjax.processes import by_leader
from mmjax.randomness import derive_seed
from mmjax.sampling.cost import count_flops
from mmjax.sampling.sampler import Sampler
from mmjax.search.problem import Problem
from mmjax.sliced.pyramid import Stage, grid_for, plan
from mmjax.storage.marginal_store import MarginalStore
from mmjax.storage.sliced import read_stages, write_stages
from mmjax.storage.transports import transport_arrays, transport_from
from mmjax.training.marginals import Ends, fill_store
from mmjax.training.progress import progress_bar

# It uses d · n / 50 directions for n examples of dimension d, within the limits below.
_EXAMPLES_A_SWEEP = 50
_FEWEST_DIRECTIONS = 2_000
_MOST_DIRECTIONS = 10**6
# Matching more axes than this made images worse.
_MOST_AXES = 64
_EXAMPLES_AN_AXIS = 16


class Transports:
    """Plans and fits the transport from a sampler's samples to a problem's data."""

    def __init__(self, problem: Problem, spatial: bool) -> None:
        self._problem, self.spatial = problem, spatial
        points, self._repeats = problem.fitting.points, problem.data.repeats
        self._particles = problem.count if points is None else len(points)
        self._distinct = round(len(problem.data.x) / self._repeats)
        examples = min(self._particles, self._distinct)
        self._axes = min(_MOST_AXES, math.prod(problem.shape), -(-examples // _EXAMPLES_AN_AXIS))

    @cached_property
    def _described(self) -> Transport:
        # Hosts that round otherwise could find other modes.
        return by_leader(lambda: transport.describe_data(self._problem.data, self.spatial))

    def affordable(self, cost: float) -> tuple[list[Stage] | None, float]:
        """Returns the stages of its sliced flow, thinned to that `cost`, and the whole's cost.

        There may be no stages. None means that even the other parts cost too much.
        """
        grid = grid_for(self._problem.shape, self.spatial)
        if (least := self._cost([])) >= cost:
            return None, 0.0
        size, examples = math.prod(grid), min(self._particles, 2 * self._distinct)
        if examples < size:
            # A sliced flow would fit their sampling noise, which new samples get as grain.
            return [], least
        # A small table would be learned by heart from that many.
        fewest = min(_FEWEST_DIRECTIONS, math.inf if self.spatial else self._distinct / 2)
        directions = np.clip(size * examples / _EXAMPLES_A_SWEEP, fewest, _MOST_DIRECTIONS)
        while True:
            stages = plan(grid, math.ceil(directions), self._particles)
            if (needed := self._cost(stages)) <= cost:
                return stages, needed
            if all(stage.steps == 1 for stage in stages):
                return [], least
            directions *= 0.97 * (cost - least) / (needed - least)

    def fitted(self, base: Sampler, stages: list[Stage]) -> Transport:
        problem = self._problem
        if not (path := problem.folder / "transport.safetensors").exists():
            samples = self._forward(base)
            with progress_bar("transport", "directions", sum(s.directions for s in stages)) as bar:
                found = transport.fit(
                    self._described,
                    samples,
                    problem.data,
                    stages,
                    axes=self._axes,
                    spatial=self.spatial,
                    repeats=self._repeats,
                    seed=derive_seed(problem.seed, "transport"),
                    on_step=bar.update,
                )
            write_stages(path, found.legs, problem.shape, transport_arrays(found))
        stored = transport_from(*read_stages(path)[:2])
        assert stored
        return stored

    def _cost(self, stages: list[Stage]) -> float:
        problem = self._problem
        blank = transport.blank(self._described, problem.data.cond, stages, self._axes)
        work = count_flops(blank.field, problem.shape, problem.fitting.conditions)
        return work / problem.flops_per_nfe

    def _forward(self, base: Sampler) -> Examples:
        problem, count = self._problem, self._particles
        key, origin = problem.key("forward"), problem.fitting
        store = MarginalStore(problem.folder / "forward", (1, count, *problem.shape))

        def ends(start: int, stop: int) -> Ends:
            x, _, cond = origin.start(key, np.arange(start, stop), problem.shape)
            return x, cond

        sampler, size = replace(base, source=origin), problem.batch_size
        fill_store(store, sampler, ends, [base.steps], backwards=False, batch_size=size)
        return Examples(store.read(np.zeros(count, int), np.arange(count)), origin.cond(key, count))
