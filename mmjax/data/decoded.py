"""A cache of decoded examples, for sources that are slow to read."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock

from mmjax.data.dataset import Dataset
from mmjax.data.mapped import joined, map_rows, write_rows
from mmjax.storage.files import name_for
from mmjax.storage.paths import cache_folder

_SLOW_BYTES = 256 * 2**20


def decoded(files: Sequence[Path], settings: object, parts: Iterable[Dataset]) -> Dataset:
    """Concatenates `parts`, or reads the result from the cache if `files` are large.

    `parts` must be lazy, and must depend only on `files` and `settings`.
    """
    labels: list[np.ndarray] = []

    def examples() -> Iterator[np.ndarray]:
        for part in parts:
            labels.extend([] if part.labels is None else [part.labels])
            yield part.examples

    # Only the system can set ctime, so every edit of a file changes it.
    states = [(str(file.absolute()), (s := file.stat()).st_size, s.st_ctime_ns) for file in files]
    if sum(size for _, size, _ in states) < _SLOW_BYTES:
        return Dataset(joined(examples()), np.concatenate(labels) if labels else None)

    folder = cache_folder() / "data" / name_for({"files": states, "settings": settings})
    rows, index, unfinished = (folder / name for name in ("rows", "index.npz", "unfinished.npz"))
    folder.mkdir(parents=True, exist_ok=True)
    # The processes of a host start together. One decodes, and the others wait for it.
    with FileLock(folder / ".lock"):
        if not (index.exists() and rows.exists()):
            index.unlink(missing_ok=True)
            with rows.open("wb") as file:
                like = write_rows(file, examples())
            np.savez(unfinished, like=like, labels=np.concatenate(labels or [np.empty(0)]))
            unfinished.replace(index)
    with np.load(index) as found:
        classes = found["labels"]
        return Dataset(map_rows(rows, found["like"]), classes if len(classes) else None)
