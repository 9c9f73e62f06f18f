"""What the search measured on the sampler that it chose."""

from typing import Any, NamedTuple

from mmjax.evaluation.evaluator import Scores

_SCORED = ("real", "plain", "corrected")
_SHOWN = {
    "c2st": "C2ST",
    "marginal": "the largest marginal distance",
    "coverage": "the lowest coverage of a region",
    "precision": "precision",
    "recall": "recall",
}


class Findings(NamedTuple):
    """The baseline and the best corrected sampler, scored against the validation examples.

    Attributes:
        solver: The baseline's solver.
        grid: The baseline's times.
        samples: How many each sampler drew, from the same fresh noise.
        real: The `Scores` of the training examples, which show what is achievable.
        plain: The `Scores` of the baseline.
        corrected: The `Scores` of the returned sampler, or else of the best one that failed the
            check. None if no correction was worth checking.
        error: The standard error of `gain`.
        reason: Why the baseline is returned, if it is.
        gain: By how much the correction lowers the FD, with the FD's small-sample bias removed,
            or the objective if one was given.
        helped: Whether the correction passed the check, and is returned.

    Example:
        >>> findings = mmjax.improve(velocity, data, key=key, budget=8).findings  # doctest: +SKIP
        >>> print(findings)  # doctest: +SKIP
    """

    solver: str
    grid: list[float]
    samples: int
    real: Scores
    plain: Scores
    corrected: Scores | None = None
    error: float = 0.0
    reason: str = ""
    gain: float = 0.0
    helped: bool = False

    def record(self) -> dict[str, Any]:
        scores = {name: getattr(self, name) for name in _SCORED}
        return self._asdict() | {name: each and each._asdict() for name, each in scores.items()}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Findings":
        scores: dict[str, Any] = {name: record[name] and Scores(**record[name]) for name in _SCORED}
        return cls(**record | scores)

    def __str__(self) -> str:
        plain, corrected = self.plain, self.corrected
        measure, key = (
            ("validation FD", "fd") if plain.objective is None else ("objective", "objective")
        )
        text = (
            f"The best plain sampler, {self.solver} in {len(self.grid) - 1} steps, has "
            f"{measure} {getattr(plain, key):.3g}, "
            f"and real data has {getattr(self.real, key):.3g}. "
        )
        if not (corrected and self.helped):
            return f"{text}No correction is applied, because {self.reason}."
        *others, last = (
            f"{name} from {getattr(plain, key):.2f} to {getattr(corrected, key):.2f}"
            for key, name in _SHOWN.items()
            if getattr(plain, key) is not None
        )
        gain = f"{self.gain:.3g} ± {self.error:.2g}"
        return f"{text}Corrections lower that by {gain}, and take {', '.join(others)} and {last}."
