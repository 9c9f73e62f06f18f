"""Tuning a schedule: which corrector to apply at which times, with which alpha and beta."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mmjax.sampling.spec import CorrectionSpec, SamplerSpec
from mmjax.search.trials import Trials

# The steps at which each corrector may be applied, by its name.
type Choices = Mapping[str, Sequence[int]]
# Samplers, each with the ending of its row's name.
type Found = Iterator[tuple[str, SamplerSpec]]

# Useful alphas differ by orders of magnitude between correctors, so tuning starts from the alpha
# that moves samples by this fraction of their spread.
_FIRST_MOVE = 0.04
_MOST_DOUBLINGS = 5


@dataclass(frozen=True)
class Tuner:
    """Adds corrections to a sampler, one at a time.

    Attributes:
        alpha_ranges: The lowest and highest alpha of each corrector.
        betas: The noise levels to try, beside 0.
        most: The most corrections to add.
        least_gain: A greedy round must lower the score by more than this.
        affordable: Whether a sampler is within the budget.
        grid_stride: `grid` takes every so many points of the paper's grid.
    """

    trials: Trials
    alpha_ranges: Mapping[str, tuple[float, float]]
    betas: Sequence[float] = ()
    most: int = 1
    least_gain: float = 0.0
    affordable: Callable[[SamplerSpec], bool] = lambda spec: True
    grid_stride: int = 1

    def greedy(self, spec: SamplerSpec, choices: Choices) -> Found:
        """Yields the best sampler with 1, 2, ... more corrections, while each beats the last."""
        score = self.trials.score
        for number in range(1, self.most + 1):
            affordable = {
                name: steps
                for name, steps in choices.items()
                if self.affordable(spec.adding(CorrectionSpec(name, steps[0], 1.0)))
            }
            best = self.add(spec, affordable) if affordable else spec
            if not score(best) < score(spec) - self.least_gain:
                return
            yield str(number), (spec := best)

    def alone(self, spec: SamplerSpec, choices: Choices) -> Found:
        for name, step in _each(choices):
            yield f"at{step}", self.add(spec, {name: [step]})

    def cumulative(self, spec: SamplerSpec, choices: Choices) -> Found:
        for name, step in _each(choices):
            yield f"to{step}", (spec := self.add(spec, {name: [step]}))

    def repeated(self, spec: SamplerSpec, choices: Choices) -> Found:
        for number in range(1, self.most + 1):
            name, step, *_ = (spec := self.add(spec, choices)).corrections[-1]
            choices = {name: [step]}
            yield f"{number}at{step}", spec

    def grid(self, spec: SamplerSpec, choices: Choices) -> Found:
        """The paper's grid (its A.10.4), at each time in turn, with the earlier ones fixed."""
        fine, coarse = (np.arange(0, n + 1, self.grid_stride) for n in (10, 40))
        for name, step in _each(choices):
            last = step == spec.steps
            alphas = fine / 100 if last and name == "classifier" else coarse / 20
            points = itertools.product(
                alphas[1:].tolist(), [0.0] if last else (fine / 100).tolist()
            )
            longer = [spec.adding(CorrectionSpec(name, step, *point)) for point in points]
            spec = min([spec, *longer], key=lambda each: self.trials.score(each, step))
        if spec.corrections:
            yield "grid", spec

    def add(self, spec: SamplerSpec, choices: Choices) -> SamplerSpec:
        """Returns `spec` with the best further correction, even if that harms."""
        score, tuned = self.trials.score, []
        for name, steps in choices.items():
            best = self._add_noise(min((self._extend(spec, name, n) for n in steps), key=score))
            tuned.append(self.refine(best) if score(best) < score(spec) else best)
        return min(tuned, key=score)

    def refine(self, spec: SamplerSpec) -> SamplerSpec:
        """Tunes each alpha in factors of √2, the newest first."""
        for index in reversed(range(len(spec.corrections))):
            spec = self._climb(spec, index, factor=2**0.5)
        return spec

    def _extend(self, spec: SamplerSpec, name: str, step: int) -> SamplerSpec:
        if earlier := [each.alpha for each in spec.corrections if each.step == step]:
            alpha = earlier[-1] / 2
        else:
            alpha = _FIRST_MOVE / max(self.trials.noise.relative_move(spec, name, step), 1e-12)
        index = len(spec.corrections)
        first = self._scaled(spec.adding(CorrectionSpec(name, step, abs(alpha))), index, 1)
        halved = self._scaled(first, index, 1 / 2)
        none, half, full = (self.trials.score(each, step) for each in (spec, halved, first))
        # Where the parabola through these scores rises from alpha = 0, no smaller alpha will help.
        if none <= half <= full < math.inf and 4 * half >= 3 * none + full:
            if self.alpha_ranges[name][0] >= 0:
                return halved
            first = self._scaled(first, index, -1)
        return self._climb(first, index, factor=2)

    def _climb(self, spec: SamplerSpec, index: int, factor: float) -> SamplerSpec:
        """Divides or multiplies one alpha by `factor` for as long as that helps."""
        step, start = spec.corrections[index].step, spec
        for scale in (1 / factor, factor):
            for _ in range(_MOST_DOUBLINGS):
                scaled = self._scaled(spec, index, scale)
                if self.trials.score(scaled, step) >= self.trials.score(spec, step):
                    break
                spec = scaled
            if spec != start:
                break
        return spec

    def _add_noise(self, spec: SamplerSpec) -> SamplerSpec:
        *earlier, newest = spec.corrections
        betas = self.betas if newest.step < spec.steps else ()
        noisy = [spec.with_corrections(*earlier, newest._replace(beta=beta)) for beta in betas]
        return min([spec, *noisy], key=lambda each: self.trials.score(each, newest.step))

    def _scaled(self, spec: SamplerSpec, index: int, scale: float) -> SamplerSpec:
        corrections = list(spec.corrections)
        name, _, alpha, _ = corrections[index]
        alpha = float(f"{np.clip(alpha * scale, *self.alpha_ranges[name]):.3g}")
        corrections[index] = corrections[index]._replace(alpha=alpha)
        return spec.with_corrections(*corrections)


def whole(spec: SamplerSpec, choices: Choices) -> Found:
    """Yields alpha = 1 at each time, which needs no trials."""
    for name, step in _each(choices):
        yield f"whole{step}", spec.adding(CorrectionSpec(name, step, 1.0))


def _each(choices: Choices) -> Iterator[tuple[str, int]]:
    return ((name, step) for name, steps in choices.items() for step in steps)


# Only the greedy strategy leaves out schedules that don't help. The others are the paper's studies.
STRATEGIES: dict[str, Callable[[Tuner, SamplerSpec, Choices], Found]] = {
    "greedy": Tuner.greedy,
    "alone": Tuner.alone,
    "cumulative": Tuner.cumulative,
    "repeated": Tuner.repeated,
    "grid": Tuner.grid,
}
