"""Times each feature beside a baseline, on JAX's default device. Run it on idle cores:

    python benchmarks/run.py [CASE ...]

It needs the baselines' libraries: see docs/benchmarks.md. Each case runs in a process of its own.
"""

import argparse
import importlib
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import MagicMock

from tabulate import tabulate

CASES = sorted(path.stem for path in Path(__file__).with_name("cases").glob("*.py"))
HEADERS = ["Work", "mmjax", "Baseline", "Baseline's time", "Speed-up", "Peak GB"]


def measure(case: str) -> list[list[str]]:
    # JAX and PyTorch share the GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # torch-fidelity imports it for its data sets, which aren't used.
    for part in ("", ".datasets", ".transforms", ".transforms.functional"):
        sys.modules[f"torchvision{part}"] = MagicMock(CIFAR10=object, CIFAR100=object, STL10=object)
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MMJAX_CACHE"] = f"{scratch}/cache"
        for row in importlib.import_module(f"cases.{case}").rows(Path(scratch)):
            print(*row.cells(), sep=" | ", file=sys.stderr)
            lines.append(row.cells())
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"default: all of {', '.join(CASES)}")
    cases = parser.parse_args().cases or CASES
    if unknown := set(cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        lines = [line for found in pool.map(measure, cases) for line in found]
    print(tabulate(lines, HEADERS, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
