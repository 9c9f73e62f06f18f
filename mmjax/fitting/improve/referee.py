"""Judging samples against the validation data, together with their conditions."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from mmjax.errors import UserError
from mmjax.fitting.bulk import DivergenceError
from mmjax.fitting.improve.problem import Examples, Problem
from mmjax.metrics.components import COMPONENTS, Rows, fit_components, fit_features
from mmjax.metrics.frechet import fit_gaussian, frechet_distance
from mmjax.metrics.neighbours import precision_and_recall
from mmjax.sampling.origin import are_classes

Extract: TypeAlias = Callable[[np.ndarray], Float[ArrayLike, "batch *features"]]

_FOR_COMPONENTS = 5_000
_JACKKNIFE_GROUPS = 10
# Detail within this many times real data's FD is as good as can be told.
_AS_IF_REAL = 2


class Verdict(NamedTuple):
    """`detail` is the FD in the fine detail alone, where the default features have any."""

    fd: float
    precision: float
    recall: float
    detail: float = 0.0

    def harm(self, plain: "Verdict", real: "Verdict") -> float:
        """How far the detail is worse than the plain sampler's, as a share of that.

        Detail is a small part of the FD, which blur or grain could buy down at the eye's expense.
        """
        allowed = max(plain.detail, _AS_IF_REAL * real.detail)
        return max(self.detail / allowed - 1, 0) if allowed else 0.0


class Referee:
    """Judges in `features`, or else in the data's principal components and fine detail."""

    def __init__(self, problem: Problem, features: Extract | None) -> None:
        self._problem = problem
        self._features = features or fit_features(problem.data.x[:_FOR_COMPONENTS])
        self._reference = self._extract(problem.validation.x)
        self._detail = slice(COMPONENTS, 0 if features else self._reference.shape[1])
        self._code = None
        if problem.data.cond is not None:
            self._code = _coder(problem.validation, np.sqrt(self._reference.var(axis=0).sum()))
            self._reference = np.hstack([self._reference, self._code(problem.validation)])
        self._gaussian = fit_gaussian([self._reference])

    def rows(self, examples: Examples) -> Rows:
        rows = self._extract(examples.x)
        return np.hstack([rows, self._code(examples)]) if self._code else rows

    def fd(self, rows: Rows) -> float:
        return frechet_distance(fit_gaussian([rows]), self._gaussian)

    def verdict(self, rows: Rows) -> Verdict:
        fewer = min(len(rows), len(self._reference))
        ours, real = (each[:, self._detail] for each in (rows, self._reference))
        detail = frechet_distance(fit_gaussian([ours]), fit_gaussian([real])) if ours.size else 0.0
        shares = precision_and_recall(rows[:fewer], self._reference[:fewer])
        return Verdict(self.fd(rows), *shares, detail)

    def standard_error(self, rows: Rows, others: Rows) -> float:
        """Of the difference in FD between samples of one noise, by a jackknife on both sides."""
        gains = []
        for group in range(_JACKKNIFE_GROUPS):
            first, second, reference = (
                fit_gaussian([np.delete(each, slice(group, None, _JACKKNIFE_GROUPS), axis=0)])
                for each in (rows, others, self._reference)
            )
            gains.append(frechet_distance(first, reference) - frechet_distance(second, reference))
        return float(np.sqrt((_JACKKNIFE_GROUPS - 1) * np.var(gains)))

    def _extract(self, x: np.ndarray) -> Rows:
        size = self._problem.batch_size
        parts = [np.asarray(self._features(x[n : n + size])) for n in range(0, len(x), size)]
        if any(part.ndim < 2 for part in parts) or sum(map(len, parts)) != len(x):
            raise UserError("features= must return a row of numbers for each example of a batch.")
        rows = np.concatenate(parts).reshape(len(x), -1)
        if not np.isfinite(rows).all():
            raise DivergenceError(
                "features= gave NaN or infinite values. It must also take samples that lie "
                "beyond the data's range."
            )
        return rows


def _coder(examples: Examples, spread: float) -> Callable[[Examples], Rows]:
    """Returns the map from conditions to features of that total `spread`."""
    labels = [np.unique(p) if are_classes(p) else None for p in jax.tree.leaves(examples.cond)]

    def flat(examples: Examples) -> Rows:
        parts = zip(map(np.asarray, jax.tree.leaves(examples.cond)), labels, strict=True)
        columns = (
            p.reshape(len(p), -1) if known is None else p[:, None] == known for p, known in parts
        )
        return np.hstack(list(columns)).astype(np.float32)

    components = fit_components(flat(examples))
    scale = spread / max(np.sqrt(components(flat(examples)).var(axis=0).sum()), 1e-12)
    return lambda examples: scale * components(flat(examples))
