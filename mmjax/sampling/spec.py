"""The description of a sampler that the search compares, and that results and files store."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mmjax.fields import Field
from mmjax.sampling.sampler import Sampler
from mmjax.sampling.schedule import Correction
from mmjax.sampling.source import SourceDistribution
from mmjax.solvers import get_solver, has_history
from mmjax.solvers.adams_bashforth import FittedAdamsBashforth
from mmjax.solvers.integrate import time_grid
from mmjax.solvers.interface import Grid


class CorrectionSpec(NamedTuple):
    """A `Correction` whose corrector is given by name."""

    corrector: str
    step: int
    alpha: float
    beta: float = 0.0


class SamplerSpec(NamedTuple):
    """A `Sampler` without its flow, and with names in place of its solver and correctors.

    With `weights`, the solver is `ab2` with those changes, as in `FittedAdamsBashforth`.
    """

    solver: str
    times: tuple[float, ...]
    corrections: tuple[CorrectionSpec, ...] = ()
    parallel: bool = False
    restart: bool = False
    weights: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def of(cls, solver: str, grid: int | Sequence[float] | Grid) -> "SamplerSpec":
        """Returns a plain sampler. A whole number is that many uniform steps."""
        times = time_grid(grid) if isinstance(grid, int) else np.asarray(grid, float)
        return cls(solver, tuple(times.tolist()))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "SamplerSpec":
        spec = cls.of(record["solver"], record.get("times", record["steps"]))._replace(
            corrections=tuple(CorrectionSpec(**each) for each in record["corrections"]),
            parallel=record.get("parallel", False),
            weights=tuple(map(tuple, record.get("weights", ()))),
        )
        return spec._replace(restart=spec._interrupts_history and not record.get("keeps_history"))

    def record(self) -> dict[str, Any]:
        """Returns its fields as JSON values. Those that have no effect are left out."""
        optional = {
            "parallel": self.parallel,
            "times": not self._is_uniform and list(self.times),
            "keeps_history": self._interrupts_history and not self.restart,
            "weights": list(map(list, self.weights)),
        }
        corrections = [each._asdict() for each in self.corrections]
        record = {"solver": self.solver, "steps": self.steps, "corrections": corrections}
        return record | {name: value for name, value in optional.items() if value}

    def build(
        self,
        flow: Field,
        shape: tuple[int, ...],
        source: SourceDistribution,
        correctors: Mapping[str, Field] = {},
    ) -> Sampler:
        corrections = tuple(
            Correction(step, correctors[name], alpha, beta)
            for name, step, alpha, beta in self.corrections
        )
        grid = np.array(self.times)
        solver = FittedAdamsBashforth(np.array(self.weights)) if self.weights else self.solver
        return Sampler(flow, shape, grid, solver, corrections, self.parallel, source, self.restart)

    def with_corrections(self, *corrections: CorrectionSpec) -> "SamplerSpec":
        """Returns this sampler with `corrections` in place of its own."""
        return self._replace(corrections=corrections)

    def adding(self, correction: CorrectionSpec) -> "SamplerSpec":
        return self.with_corrections(*self.corrections, correction)

    @property
    def steps(self) -> int:
        return len(self.times) - 1

    @property
    def solver_name(self) -> str:
        """The solver and its steps, such as midpointx4, or ab2x8-fitted on a fitted grid."""
        if self.steps == 1 and get_solver(self.solver).nfe_per_step is None:
            return self.solver
        return f"{self.solver}x{self.steps}{'' if self._is_uniform else '-fitted'}"

    @property
    def _is_uniform(self) -> bool:
        return np.array_equal(self.times, time_grid(self.steps))

    @property
    def _interrupts_history(self) -> bool:
        """Whether a correction lies between two steps of a multistep solver."""
        between = any(0 < c.step < self.steps or self.parallel for c in self.corrections)
        return between and has_history(self.solver)
