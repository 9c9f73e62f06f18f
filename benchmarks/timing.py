"""Timings and peak memory of mmjax beside a baseline."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Timing(NamedTuple):
    """`gigabytes` is the peak of the whole process on the host, with both sides loaded."""

    seconds: float
    gigabytes: float

    def per(self, count: float) -> "Timing":
        return self._replace(seconds=self.seconds / count)


class Row(NamedTuple):
    """One row of the table: mmjax's timing of some work, and any baseline's."""

    work: str
    ours: Timing
    baseline: str = ""
    theirs: Timing | None = None

    def cells(self) -> list[str]:
        ours, theirs = self.ours, self.theirs
        ratio = theirs and f"{theirs.seconds / ours.seconds:.2f}"
        compared = [_duration(theirs.seconds), ratio] if theirs else ["", ""]
        peaks = ", ".join(f"{side.gigabytes:.1f}" for side in (ours, theirs) if side)
        return [self.work, _duration(ours.seconds), self.baseline, *compared, peaks]


def timed(*works: Callable[[], object], repeats: int = 3, warm: bool = True) -> list[Timing]:
    """Returns each function's best time. The calls alternate, so that load affects all alike."""
    for work in works if warm else ():
        _once(work)
    rounds = [[_once(work) for work in works] for _ in range(repeats)]
    return [min(timings) for timings in zip(*rounds, strict=True)]


def peak_gigabytes() -> float:
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e6


def _once(work: Callable[[], object]) -> Timing:
    import jax

    # The other library's idle threads spin for a moment.
    time.sleep(0.15)
    Path("/proc/self/clear_refs").write_text("5")
    started = time.perf_counter()
    jax.block_until_ready(work())
    return Timing(time.perf_counter() - started, peak_gigabytes())


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"
