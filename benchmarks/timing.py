"""Times and peak memory, side by side."""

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
    """`target` is the least ratio of the peer's time to ours, or with no peer the most seconds."""

    work: str
    ours: Timing
    against: str = ""
    theirs: Timing | None = None
    target: float | None = None

    def cells(self) -> list[str]:
        ours, theirs, target = self.ours, self.theirs, ""
        ratio = theirs and theirs.seconds / ours.seconds
        if self.target:
            met = ratio >= self.target if ratio else ours.seconds < self.target
            target = f"{self.target:.2g}{'' if ratio else ' s'}{'' if met else ', **missed**'}"
        peer = [_duration(theirs.seconds), f"{ratio:.2f}"] if theirs else ["", ""]
        peaks = ", ".join(f"{side.gigabytes:.1f}" for side in (ours, theirs) if side)
        return [self.work, _duration(ours.seconds), self.against, *peer, target, peaks]


def timed(*works: Callable[[], object], repeats: int = 3, warm: bool = True) -> list[Timing]:
    """Returns each one's least time. They take turns, so that a slow spell hits all alike."""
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
