"""Training state in orbax checkpoints."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax import ShapeDtypeStruct
from jax.sharding import Sharding
from jaxtyping import PyTree

from mmjax.errors import UserError
from mmjax.processes import by_leader
from mmjax.storage.files import cannot_write, check_format
from mmjax.storage.paths import absolute, remove_tree

# The item that holds the other items' checksums. orbax would not notice most changed bytes.
_CHECKSUMS = "checksums"


class Checkpoints:
    """The two newest checkpoints of one network. A kill during a save leaves them intact."""

    def __init__(self, manager: ocp.CheckpointManager) -> None:
        self._manager = manager

    @property
    def step(self) -> int:
        """The number of training steps that the newest checkpoint holds, or 0."""
        return self._manager.latest_step() or 0

    def save(self, step: int, parts: dict[str, PyTree]) -> None:
        """Starts to write, and returns once the arrays have been copied."""
        items = {name: ocp.args.StandardSave(part) for name, part in parts.items()}
        items[_CHECKSUMS] = ocp.args.JsonSave({name: _checksum(p) for name, p in parts.items()})
        with _writing(self._manager):
            self._manager.save(step, args=ocp.args.Composite(**items))

    def restore(self, like: dict[str, PyTree], sharding: Sharding) -> dict[str, PyTree]:
        """Reads the items named in `like` with any sharding, whichever devices wrote them."""
        like = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), like)
        items = {name: ocp.args.StandardRestore(part) for name, part in like.items()}
        # Checksums are optional in format 1.
        if (self._manager.directory / str(self.step) / _CHECKSUMS).exists():
            items[_CHECKSUMS] = ocp.args.JsonRestore()
        try:
            parts = dict(self._manager.restore(self.step, args=ocp.args.Composite(**items)))
            for name, checksum in parts.pop(_CHECKSUMS, {}).items():
                if name in parts and _checksum(parts[name]) != checksum:
                    raise ValueError(f"{name} doesn't match its checksum")
            return parts
        except Exception as error:  # orbax raises many types, including Exception itself.
            raise UserError(
                f"Cannot read the checkpoint {self._manager.directory / str(self.step)} "
                f"({str(error)[:120]!r}). If it is damaged, delete it and run again."
            ) from error


@contextmanager
def open_checkpoints(directory: Path, *, read_only: bool = False) -> Iterator[Checkpoints]:
    if read_only and not any(directory.glob("[0-9]*")):
        raise UserError(f"There is no checkpoint in {directory}. Run again to train it anew.")
    check_format(directory)
    # A reader must not delete the checkpoint that a running job is still writing. orbax's own
    # clean-up is not used: its thread outlives the manager, and races with the next manager.
    if not read_only:
        half_written = f"*{ocp.utils.TMP_DIR_SUFFIX}*"
        by_leader(lambda: list(map(remove_tree, directory.glob(half_written))))
    options = ocp.CheckpointManagerOptions(max_to_keep=2, create=False)
    manager = ocp.CheckpointManager(absolute(directory), options=options)
    try:
        yield Checkpoints(manager)
    finally:
        with _writing(manager):
            manager.close()


def _checksum(part: PyTree) -> list[int]:
    """Returns a CRC of each array. It uses threads, since training waits for it."""
    with ThreadPoolExecutor() as threads:
        return list(threads.map(zlib.crc32, map(np.ascontiguousarray, jax.tree.leaves(part))))


@contextmanager
def _writing(manager: ocp.CheckpointManager) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise cannot_write(manager.directory, error) from error
