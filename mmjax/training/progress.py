"""Progress bars that also suit a log file."""

import sys

from tqdm.auto import tqdm

from mmjax.processes import leads


def progress_bar(name: str, unit: str, total: int | None = None, done: int = 0) -> tqdm:
    """Returns a progress bar that appears only if the work takes over a second."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        desc=name,
        unit=f" {unit}",
        total=total,
        initial=done,
        mininterval=interval,
        delay=1,
        disable=not leads(),
    )
