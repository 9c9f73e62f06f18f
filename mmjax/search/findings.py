"""What `improve` measured on the sampler that it returns."""

from typing import Any, NamedTuple

from mmjax.evaluation.evaluator import Scores

_SCORED = ("real", "plain", "corrected")


class Findings(NamedTuple):
    """The best plain sampler and the best corrected one, against the validation examples.

    Attributes:
        solver: The plain sampler's.
        grid: The plain sampler's times.
        samples: How many each sampler drew, from the same fresh noise.
        real: The scores of training examples.
        plain: The scores of the plain sampler.
        corrected: The scores of the returned correction, or else of the best one that failed the
            check. None if no correction was worth checking.
        error: The standard error of `gain`.
        reason: Why the plain sampler is returned, if it is.
        gain: By how much the correction lowers the FD, with the FD's small-sample bias removed.
        helped: Whether the correction passed the check, and is returned.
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

    @classmethod
    def from_format_1(cls, record: list[Any], helped: bool) -> "Findings":
        solver, grid, samples, real, plain, corrected, error, reason = record
        scores = Scores(*real), Scores(*plain), corrected and Scores(*corrected)
        gain = plain[0] - corrected[0] if corrected else 0.0
        return cls(solver, grid, samples, *scores, error, reason * (not helped), gain, helped)

    def __str__(self) -> str:
        plain, corrected = self.plain, self.corrected
        text = (
            f"The best plain sampler, {self.solver} in {len(self.grid) - 1} steps, has validation "
            f"FD {plain.fd:.3g}, where real data has {self.real.fd:.3g}. "
        )
        if corrected and self.helped:
            change = f"{self.gain:.3g} ± {self.error:.2g}"
            return (
                f"{text}Corrections lower that by {change}, and take {changes(plain, corrected)}."
            )
        return f"{text}It is returned as it is, because {self.reason}."


def changes(before: Scores, after: Scores) -> str:
    names = {
        "c2st": "C2ST",
        "marginal": "the largest marginal distance",
        "coverage": "the lowest coverage of a region",
        "precision": "precision",
        "recall": "recall",
    }
    *others, last = (
        f"{name} from {getattr(before, key):.2f} to {getattr(after, key):.2f}"
        for key, name in names.items()
        if getattr(before, key) is not None
    )
    return f"{', '.join(others)} and {last}"
