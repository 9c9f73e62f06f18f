"""The samplers that a solver fit chooses from: `ab2`, with a vector of changes.

Each change is in units of a step that is large enough to measure, and small enough to be nearly
linear. With no changes, the sampler is `ab2` on uniform time steps.
"""

import logging
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import expit, logit

from mmjax.correctors.gaussian import SeparableGaussian
from mmjax.correctors.interface import Corrector
from mmjax.correctors.moments import MomentsCorrector
from mmjax.fields import Params
from mmjax.sampling.cost import charged, cost_of
from mmjax.sampling.spec import CorrectionSpec, SamplerSpec
from mmjax.search.baselines import most_steps
from mmjax.search.problem import Problem

type Changes = Float[np.ndarray, " size"]

START, GAINS = "gaussian_start", "band_gains"
# A change for each step is interpolated from at most this many, so more steps need no more of them.
_KNOTS = 4
# The units: of logit(t), of log(the start's spread), of w, a and b, and of each band's log(gain).
_TIME, _SPREAD, _WEIGHTS, _GAINS = 0.25, 0.15, (0.5, 0.15, 0.05), (0.25, 0.12, 0.08, 0.08)
_SHORTEST_STEP = 1e-3

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SolverFamily:
    """Samplers of `steps` steps.

    Attributes:
        gaussian: The data's Gaussian model, for the start and for the gains of the sample's bands.
            With None, the samplers have no corrections.
        gaussian_start: Whether the first call is after t = 0, on a sample of that Gaussian's path.
    """

    problem: Problem
    steps: int
    gaussian: SeparableGaussian | None
    gaussian_start: bool

    @classmethod
    def within(cls, problem: Problem, budget: float) -> list["SolverFamily"]:
        """Returns those with the most steps, and with corrections if those cost no step."""
        flow, (x, cond) = problem.flow, problem.data
        steps = most_steps("ab2", budget, flow.nfe)
        # A scheduler is not told the class.
        gaussian = SeparableGaussian.fit(x, None if flow.pipeline else cond)
        start = MomentsCorrector().build(gaussian.start(0.5), flow)
        cost = charged(cost_of(start, flow, problem.shape, problem.source.conditions))
        if steps * flow.nfe + 2 * cost > budget:
            _log.info("The Gaussian start and band gains need %.2g NFE more budget.", 2 * cost)
            return [cls(problem, steps, None, False)]
        # No flow-matching pipeline lets a scheduler change the noise before the first call.
        keeps_noise = flow.pipeline and not flow.pipeline.time_range
        starts = (False,) if keeps_noise or problem.source.points is not None else (True, False)
        return [cls(problem, steps, gaussian, start) for start in starts]

    @property
    def size(self) -> int:
        return sum(self._sizes.values())

    def sampler(self, changes: Changes) -> tuple[SamplerSpec, dict[str, Corrector]]:
        """Returns the sampler, and the correctors that it names."""
        ends = np.cumsum(list(self._sizes.values()))
        part = dict(zip(self._sizes, np.split(changes, ends[:-1]), strict=True))
        times = self._times(part["times"])
        # The first step has no earlier velocity to extrapolate from.
        w = np.append(0, _interpolated(part["w"], self.steps - 1))
        a, b = (_interpolated(part[name], self.steps) for name in "ab")
        weights = np.stack([w, a, b], axis=1) * _WEIGHTS
        base = SamplerSpec.of("ab2", times)._replace(weights=tuple(map(tuple, weights.tolist())))

        flow, found = self.problem.flow, dict[str, tuple[int, Params]]()
        if self.gaussian and self.gaussian_start:
            scale = float(flow.pipeline.noise_scale(times[0])) if flow.pipeline else 1.0
            spread = np.exp(_SPREAD * part["spread"][0])
            found[START] = 0, self.gaussian.start(times[0], scale, spread)
        if self.gaussian:
            found[GAINS] = self.steps, self.gaussian.filter(part["gains"] * _GAINS)
        method = MomentsCorrector()
        correctors = {
            name: Corrector(method, params, method.build(params, flow), base, (step,))
            for name, (step, params) in found.items()
        }
        corrections = (CorrectionSpec(name, step, 1.0) for name, (step, _) in found.items())
        return base.with_corrections(*corrections), correctors

    @property
    def _sizes(self) -> dict[str, int]:
        return {
            "times": min(self.steps - (not self.gaussian_start), _KNOTS),
            "spread": int(self.gaussian_start),
            "w": min(self.steps - 1, _KNOTS),
            "a": min(self.steps, _KNOTS),
            "b": min(self.steps, _KNOTS),
            "gains": len(_GAINS) if self.gaussian else 0,
        }

    def _times(self, changes: Changes) -> Float[np.ndarray, " times"]:
        # The Gaussian start takes the first step of a grid that has one step more.
        uniform = np.linspace(0, 1, self.steps + 1 + self.gaussian_start)[1:-1]
        inner = np.sort(expit(logit(uniform) + _TIME * _interpolated(changes, len(uniform))))
        # Two equal times would leave ab2 no slope to extrapolate.
        inner = inner + _SHORTEST_STEP * (uniform - inner)
        return np.concatenate([[] if self.gaussian_start else [0], inner, [1]])


def _interpolated(knots: Changes, count: int) -> Float[np.ndarray, " count"]:
    if len(knots) == count:
        return knots
    return np.interp(np.linspace(0, len(knots) - 1, count), np.arange(len(knots)), knots)
