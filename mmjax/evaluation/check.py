"""The check that a sampler must pass to replace a baseline, in measures that no search optimised.

It must gain more than sampling error on held-out examples, and be no worse in a classifier
two-sample test, in any coordinate's marginal, in any region's coverage, or in fine detail.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmjax.data.splits import first_occurrences
from mmjax.evaluation.evaluator import Described, Evaluator, Scores, allowed_detail, fd_of, kid_of
from mmjax.evaluation.examples import Examples
from mmjax.metrics.components import Rows
from mmjax.metrics.regions import fit_regions
from mmjax.metrics.two_sample import fit_blurring, fit_discriminator, quantiles, wasserstein_noise

Folds = Float[np.ndarray, " folds"]

_FOLDS = 10
# A gain counts from this many standard errors.
_SIGNIFICANT = 2.0
# Those of the baseline's C2ST above 0.5. If it is high by chance, every candidate seems to gain.
_DETECTED = 3.0
# With continuous conditions, the samples for one condition can be far narrower than any measure of
# all samples resolves. A correction could blur them unseen, so the baseline must be this wrong.
_CLEARLY_WRONG = 0.55
_C2ST_MARGIN = 0.01
# In units of a coordinate's spread.
_MARGINAL_MARGIN = 0.02
# A region with fewer expected samples is left out of `coverage`, which it would make noisy.
_FEWEST_EXPECTED = 10
_MOST_COLUMNS = 128
# Trees split along one column at a time, so they also get these random projections.
_PROJECTIONS = 8


class Measured(NamedTuple):
    """A sampler's scores, and what a comparison needs. Each fold leaves out a tenth of each set."""

    scores: Scores
    fd_folds: Folds
    detail_folds: Folds
    c2st_folds: Folds
    kid_folds: Folds
    objective_folds: Folds
    marginals: Float[np.ndarray, " coordinates"]
    region_counts: Int[np.ndarray, " regions"]
    samples: int


class Gain(NamedTuple):
    value: float
    error: float

    @classmethod
    def of(cls, whole: float, folds: Folds) -> "Gain":
        """The jackknife. It also removes the FD's bias towards samples that vary too little."""
        value = whole + (len(folds) - 1) * (whole - folds.mean())
        return cls(float(value), float(np.sqrt((len(folds) - 1) * folds.var())))

    @property
    def significant(self) -> bool:
        return self.value > _SIGNIFICANT * self.error


class Comparison(NamedTuple):
    """The gain in FD, KID or the objective, and why the candidate fails, or "" if it passes."""

    gain: Gain
    objection: str


class Check:
    """Compares sets of equally many samples, which were drawn from the same fresh noise."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._training, self._held = evaluator.training.described, evaluator.validation.described
        first = first_occurrences(np.concatenate([evaluator.data.x, evaluator.held_out.x]))
        distinct, examples = np.unique(first), len(evaluator.data.x)
        # Repeats share a fold, so that they count once in an error.
        self._held_folds = np.unique(first[examples:], return_inverse=True)[1] % _FOLDS
        self._distinct, self._distinct_held = len(distinct), len(np.unique(first[examples:]))
        # Harm that any real examples show is real, so marginals and regions use all of them.
        real = Described(*map(np.vstack, zip(self._training, self._held, strict=True)))
        self._quantiles = quantiles(real.coordinates)
        order = np.random.RandomState(0).permutation(real.coordinates.shape[1])
        self._shown = order[:_MOST_COLUMNS]
        self._blur = fit_blurring(real.coordinates[distinct][:, self._shown])
        columns = self._columns(real)
        self._regions = fit_regions(columns)
        self._fractions = self._regions(columns) / len(columns)
        self._real_columns = columns[distinct[distinct < examples]], columns[examples:]

    @cached_property
    def real(self) -> Scores:
        """What the training examples score."""
        evaluator = self._evaluator
        objective = evaluator.objective(evaluator.data) if evaluator.objective else None
        return evaluator.scores(self._training, evaluator.validation)._replace(objective=objective)

    def measure(self, samples: Examples) -> Measured:
        evaluator, count = self._evaluator, len(samples.x)
        described = evaluator.describe(samples)
        columns, folds = self._columns(described), np.arange(count) % _FOLDS
        half = count // 2
        is_real = fit_discriminator(self._real_columns[0], columns[:half])
        right = ~is_real(columns[half:]), is_real(self._real_columns[1])
        left_out = []
        for fold in range(_FOLDS):
            ours, held = folds != fold, self._held_folds != fold
            fd = fd_of(described.features[ours], self._held.features[held])
            detail = fd_of(described.detail[ours], self._held.detail[held])
            c2st = (right[0][ours[half:]].mean() + right[1][held].mean()) / 2
            pretrained = described.pretrained[ours], self._held.pretrained[held]
            left_out.append((fd, detail, c2st, kid_of(*pretrained) if evaluator.network else 0))
        marginals = np.abs(quantiles(described.coordinates) - self._quantiles).mean(axis=0)
        counts, expected = self._regions(columns), count * self._fractions
        coverage = (counts / np.maximum(expected, 1))[expected >= _FEWEST_EXPECTED]
        scores = evaluator.scores(described, evaluator.validation)._replace(
            c2st=float(right[0].mean() + right[1].mean()) / 2,
            marginal=float(marginals.max()),
            coverage=float(coverage.min(initial=1)),
        )
        fds, details, c2sts, kids = np.transpose(left_out)
        objectives = []
        if objective := evaluator.objective:
            scores = scores._replace(objective=objective(samples))
            objectives = [objective(samples.take(folds != fold)) for fold in range(_FOLDS)]
        return Measured(
            scores, fds, details, c2sts, kids, np.array(objectives), marginals, counts, count
        )

    def compare(self, candidate: Measured, baseline: Measured) -> Comparison:
        ours, theirs = candidate.scores, baseline.scores
        fd = Gain.of(theirs.fd - ours.fd, baseline.fd_folds - candidate.fd_folds)
        c2st = _c2st_gain(candidate, baseline)
        # Where the trees can't tell the baseline from real data, a lower C2ST is only chance.
        chance_error = np.sqrt(1 / self._distinct_held + 2 / baseline.samples) / 4
        detected = (theirs.c2st or 0) > 0.5 + _DETECTED * chance_error
        gains = [fd, c2st] if detected else [fd]
        too_good = self._evaluator.has_continuous_conditions and (theirs.c2st or 0) < _CLEARLY_WRONG
        if ours.kid is not None and theirs.kid is not None:
            gains = [Gain.of(theirs.kid - ours.kid, baseline.kid_folds - candidate.kid_folds)]
        if ours.objective is not None and theirs.objective is not None:
            folds = baseline.objective_folds - candidate.objective_folds
            # Not corrected for bias, which would mislead for an objective that isn't smooth.
            gains = [Gain.of(0.0, folds)._replace(value=theirs.objective - ours.objective)]
        detail = Gain.of(0.0, baseline.detail_folds - candidate.detail_folds)
        variance = 1 / candidate.samples + 1 / self._distinct
        noise = wasserstein_noise(self._quantiles) * np.sqrt(variance)
        covered = np.minimum(baseline.region_counts, candidate.samples * self._fractions)
        lost = covered - candidate.region_counts
        objections = {
            "a classifier tells it from real data more easily": c2st.value < -_C2ST_MARGIN,
            "it harms a coordinate's marginal": np.any(
                candidate.marginals > baseline.marginals + 2 * noise + _MARGINAL_MARGIN
            ),
            "it loses a region of the data": np.any(
                lost > np.maximum(covered / 2, 3 * np.sqrt(covered))
            ),
            "it harms fine detail": ours.detail > allowed_detail(theirs, self.real) + detail.error,
            "it raises the FD": Gain(-fd.value, fd.error).significant,
            "its gain is within the error": not any(each.significant for each in gains),
            "the plain samples are too near the data for a harm to show": too_good
            and ours.objective is None,
        }
        return Comparison(gains[0], next((text for text, so in objections.items() if so), ""))

    def passes(self, candidate: Measured, baseline: Measured) -> bool:
        return not self.compare(candidate, baseline).objection

    def choose(self, candidates: Sequence[Measured], baseline: Measured) -> int | None:
        """Returns the index of the first that passes, or of a later one of clearly lower C2ST.

        A user's objective is never traded for C2ST.
        """
        passing = [index for index, each in enumerate(candidates) if self.passes(each, baseline)]
        if not passing:
            return None
        best, *later = passing
        for index in [] if self._evaluator.objective else later:
            if _c2st_gain(candidates[index], candidates[best]).significant:
                best = index
        return best

    def matches_data(self, measured: Measured) -> bool:
        """Whether no measure tells these samples from real data, so that no gain could be shown."""
        scores, real = measured.scores, self.real
        assert scores.c2st is not None
        recall_error = np.sqrt(real.recall * (1 - real.recall) / len(self._held_folds))
        return bool(
            scores.c2st <= 0.5 + Gain.of(scores.c2st, measured.c2st_folds).error
            and scores.fd <= real.fd
            and (scores.kid or 0) <= (real.kid or 0)
            and scores.recall >= real.recall - _SIGNIFICANT * recall_error
        )

    def _columns(self, described: Described) -> Rows:
        """What the trees and the regions see. One pixel says little, so images get features."""
        if self._evaluator.spatial:
            return described.default
        rows = described.coordinates.copy()
        rows[:, self._shown] = self._blur(rows[:, self._shown])
        axes = np.random.RandomState(0).randn(rows.shape[1], _PROJECTIONS) / np.sqrt(rows.shape[1])
        return np.hstack([rows[:, self._shown], rows @ axes, described.code], dtype=np.float32)


def _c2st_gain(candidate: Measured, baseline: Measured) -> Gain:
    assert candidate.scores.c2st is not None
    assert baseline.scores.c2st is not None
    # Below 0.5 is chance, and no better.
    whole = max(baseline.scores.c2st, 0.5) - max(candidate.scores.c2st, 0.5)
    return Gain.of(whole, baseline.c2st_folds - candidate.c2st_folds)._replace(value=whole)
