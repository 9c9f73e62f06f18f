"""Memory-mapped examples, for data sets that don't fit in memory."""

import mmap
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np
from jaxtyping import Int

from mmjax.errors import UserError

IN_MEMORY_BYTES = 16 * 2**20
# An archive may expand to this many bytes, or to this many times its own size.
_MAX_BYTES, _MAX_RATIO = 2**29, 200


def joined(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Concatenates `parts` in memory or, if they are large, in a temporary file."""
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        like = write_rows(file, parts)
        large = file.tell() > IN_MEMORY_BYTES
        file.seek(0)
        if large:
            return map_rows(file, like)
        return np.frombuffer(bytearray(file.read()), like.dtype).reshape(-1, *like.shape[1:])


def write_rows(file: IO[bytes], parts: Iterable[np.ndarray]) -> np.ndarray:
    """Writes `parts` to `file`. Returns an array of zero rows with their shape and dtype."""
    for part in parts:
        file.write(np.ascontiguousarray(part).data)
    file.flush()
    return part[:0].copy()


def map_rows(file: IO[bytes] | Path, like: np.ndarray) -> np.ndarray:
    return np.memmap(file, like.dtype, "r").reshape(-1, *like.shape[1:])


def take_rows(array: np.ndarray, rows: Int[np.ndarray, " batch"]) -> np.ndarray:
    """Returns `array[rows]`, and releases the pages of a mapped file so that memory stays low."""
    mapping: object = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    if not isinstance(mapping, mmap.mmap) or array.flags.writeable or sys.platform != "linux":
        return np.asarray(array[rows])
    taken = np.empty((len(rows), *array.shape[1:]), array.dtype)
    windows = rows * array.strides[0] // IN_MEMORY_BYTES
    order = np.argsort(windows, kind="stable")
    for near in np.split(order, np.flatnonzero(np.diff(windows[order])) + 1):
        taken[near] = array[rows[near]]
        mapping.madvise(mmap.MADV_DONTNEED)
    return taken


def check_expansion(archive: Path, size: int) -> None:
    """Refuses an archive that would expand to `size` bytes, if that suggests a zip bomb."""
    if size > max(_MAX_BYTES, _MAX_RATIO * archive.stat().st_size):
        raise UserError(
            f"it would expand to {size:,} bytes, past the limit of {_MAX_BYTES >> 20} MB or "
            f"{_MAX_RATIO} times its size. If that is right, unpack it yourself."
        )
