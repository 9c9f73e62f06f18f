"""What `improve` measured on the sampler that it returns."""

from typing import Any, NamedTuple

from mmjax.fitting.improve.referee import Verdict


class Findings(NamedTuple):
    """The best plain sampler and the best corrected one, on `samples` of fresh noise.

    `real` is as many training examples, if there are. `error` is the standard error of the
    difference in FD. With no correction worth checking, `corrected` is None, and `reason` says why.
    """

    solver: str
    grid: list[float]
    samples: int
    real: Verdict
    plain: Verdict
    corrected: Verdict | None = None
    error: float = 0.0
    reason: str = ""

    @property
    def gain(self) -> float:
        return self.plain.fd - self.corrected.fd if self.corrected else 0.0

    @property
    def helped(self) -> bool:
        return self.gain > self.error / 2 and not self._harms_detail

    @property
    def _harms_detail(self) -> bool:
        return bool(self.corrected and self.corrected.harm(self.plain, self.real))

    @classmethod
    def from_record(cls, record: list[Any]) -> "Findings":
        solver, grid, count, real, plain, corrected, *rest = record
        verdicts = Verdict(*real), Verdict(*plain), corrected and Verdict(*corrected)
        return cls(solver, grid, count, *verdicts, *rest)

    def __str__(self) -> str:
        plain, corrected = self.plain, self.corrected
        text = (
            f"The best plain sampler, {self.solver} in {len(self.grid) - 1} steps, has validation "
            f"FD {plain.fd:.3g}, where real data has {self.real.fd:.3g}. "
        )
        change = f"{self.gain:.3g} ± {self.error:.2g}"
        if corrected and self.helped:
            return (
                f"{text}Corrections lower that by {change}, and take precision from "
                f"{plain.precision:.2f} to {corrected.precision:.2f} and recall from "
                f"{plain.recall:.2f} to {corrected.recall:.2f}."
            )
        reason = f"the best correction's gain is only {change}" if corrected else self.reason
        reason = "the best correction harms fine detail" if self._harms_detail else reason
        return f"{text}It is returned as it is, because {reason}."
