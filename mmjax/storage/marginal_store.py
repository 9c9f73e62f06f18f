"""Marginals on disk: one zarr array that is written in order and read at random."""

import math
from pathlib import Path

import numpy as np
import tensorstore as ts
from jaxtyping import Float, Int

from mmjax.errors import UserError
from mmjax.storage.files import check_format, read_record, write_record

_CHUNK_BYTES = 64 * 2**20
_CHUNK_PATHS = 1024
_CACHE_BYTES = 256 * 2**20
_PROGRESS = "progress.json"


def filled_paths(directory: Path) -> int:
    progress = directory / _PROGRESS
    return read_record(progress)["filled"] if progress.exists() else 0


class MarginalStore:
    """Float32 states of shape [times, paths, *example], of which `filled` paths are written."""

    def __init__(self, directory: Path, shape: tuple[int, ...]) -> None:
        check_format(directory)
        self.directory = directory
        times, self.paths, *example = shape
        path_bytes = 4 * times * math.prod(example)
        self.chunk_paths = max(1, min(_CHUNK_PATHS, _CHUNK_BYTES // path_bytes))
        self._array = ts.open(
            {
                "driver": "zarr3",
                "kvstore": {"driver": "file", "path": str(directory.resolve() / "states")},
                "context": {"cache_pool": {"total_bytes_limit": _CACHE_BYTES}},
                "recheck_cached_data": "open",
            },
            open=True,
            create=True,
            dtype=ts.float32,
            shape=shape,
            # What is unwritten or lost must never pass for a sample.
            fill_value=np.nan,
            # One file a chunk, within which a single state can be read.
            chunk_layout=ts.ChunkLayout(
                write_chunk_shape=(times, self.chunk_paths, *example),
                read_chunk_shape=(1, 1, *example),
            ),
        ).result()

    @property
    def filled(self) -> int:
        return filled_paths(self.directory)

    def append(self, states: Float[np.ndarray, "times paths *shape"]) -> None:
        start = self.filled
        stop = start + states.shape[1]
        self._array[:, start:stop].write(states).result()
        write_record(self.directory / _PROGRESS, {"filled": stop})

    def read(
        self, times: Int[np.ndarray, " batch"], paths: Int[np.ndarray, " batch"]
    ) -> Float[np.ndarray, "batch *shape"]:
        """Returns the state of each path at the matching time index."""
        states = self._array[times, paths].read().result()
        if np.isnan(states).any():
            raise UserError(
                f"Marginals are missing from {self.directory}. Delete it, and run again."
            )
        return states
