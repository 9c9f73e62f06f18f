"""Marginals on disk: one zarr array that is written in order and read at random."""

import math
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore as ts
from jaxtyping import Float, Int

from mmjax.errors import UserError
from mmjax.processes import by_leader
from mmjax.storage.files import cannot_write, check_format, read_record, write_record
from mmjax.storage.paths import absolute, in_bucket

_CHUNK_BYTES = 64 * 2**20
_CHUNK_PATHS = 1024
# The cache for the chunks' indices. A store of at most this size is read into memory whole.
_CACHE_BYTES = 128 * 2**20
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
        address = str(absolute(directory) / "states")
        kvstore = f"{address}/" if in_bucket(address) else {"driver": "file", "path": address}
        spec = ts.Spec({"driver": "zarr3", "kvstore": kvstore, "recheck_cached_data": "open"})
        spec.update(
            dtype=ts.float32,
            shape=shape,
            # Unwritten or lost chunks read as NaN, so they can't be mistaken for samples.
            fill_value=np.nan,
            # One file per chunk, within which a single state can be read.
            chunk_layout=ts.ChunkLayout(
                write_chunk_shape=(times, self.chunk_paths, *example),
                read_chunk_shape=(1, 1, *example),
            ),
        )
        self._write(lambda: ts.open(spec, open=True, create=True))
        self._writer = ts.open(spec, open=True).result()
        # Only reads are cached, or a large store would fill the cache as it is written.
        cache = ts.Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})
        self._array = ts.open(spec, open=True, context=cache).result()

    @property
    def filled(self) -> int:
        return filled_paths(self.directory)

    def append(self, states: Float[np.ndarray, "times paths *shape"]) -> None:
        vars(self).pop("_whole", None)
        start = self.filled
        stop = start + states.shape[1]
        self._write(lambda: self._writer[:, start:stop].write(states))
        write_record(self.directory / _PROGRESS, {"filled": stop})

    def read(
        self, times: Int[np.ndarray, " batch"], paths: Int[np.ndarray, " batch"]
    ) -> Float[np.ndarray, "batch *shape"]:
        """Returns the state of each path at the matching time index."""
        small = 4 * self._array.size <= _CACHE_BYTES
        states = self._whole[times, paths] if small else self._array[times, paths].read().result()
        if np.isnan(states).any():
            raise UserError(
                f"Marginals are missing from {self.directory}. Delete it, and run again."
            )
        return states

    @cached_property
    def _whole(self) -> Float[np.ndarray, "times paths *shape"]:
        return self._array.read().result()

    def _write(self, begin: Callable[[], Any]) -> None:
        def write() -> None:
            try:
                begin().result()
            except ValueError as error:
                raise cannot_write(self.directory, error) from error

        by_leader(write)
