"""The command line, from its start to its exit. Peak memory is the command's own."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from timing import Row, Timing


def command(*arguments: str, status: int = 0, repeats: int = 1) -> Timing:
    def once() -> Timing:
        started, quiet = time.perf_counter(), subprocess.DEVNULL
        process = subprocess.Popen(
            [sys.executable, "-m", "mmjax.main", *arguments], stdout=quiet, stderr=quiet
        )
        _, ending, usage = os.wait4(process.pid, 0)
        if os.waitstatus_to_exitcode(ending) != status:
            raise RuntimeError(f"mmjax {' '.join(arguments)} failed.")
        return Timing(time.perf_counter() - started, usage.ru_maxrss / 1e6)

    return min(once() for _ in range(repeats))


def rows(scratch: Path) -> Iterator[Row]:
    workdir, out = f"--workdir={scratch / 'run'}", scratch / "samples.npz"
    yield Row("`--help`", command("--help", repeats=3))
    yield Row("A mistyped key", command("--config=digits", "--config.sed=1", status=1))
    yield Row("`--config=digits`", command("--config=digits", workdir))
    yield Row("The finished run again, which only writes the report", command(workdir))
    shutil.rmtree(next(scratch.glob("run/stages/tuning-*")))
    yield Row("The finished run with its tuning redone", command(workdir))
    generate = "generate", workdir, f"--out={out}", "--overwrite"
    yield Row("`generate`, one sample, cold cache", command(*generate, "--count=1"))
    yield Row("`generate`, one sample, warm cache", command(*generate, "--count=1", repeats=2))
    yield Row("`generate`, 200,000 samples", command(*generate, "--count=200000"))
    yield Row("`compare`, 200,000 samples", command("compare", str(out), "digits"))
