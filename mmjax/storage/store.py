"""Finished work that is kept in a folder, so that it is done once, even across a kill.

A stage is a subfolder that is named by a hash of all that its work depends on. So work is reused
exactly when that is unchanged, and other work leaves it where it is.
"""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict

from mmjax.errors import UserError
from mmjax.fields import Params
from mmjax.processes import several
from mmjax.storage.files import locked, name_for, read_record, write_record
from mmjax.storage.paths import as_path, modified
from mmjax.storage.tensors import read_params, write_params

Record = dict[str, Any]

_INPUTS = "inputs.json"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Store:
    """A folder of stages, or one stage."""

    folder: Path

    def find(self, kind: str, inputs: Record, version: int = 1) -> "Store":
        """Returns a stage without beginning it. Raise `version` when the work's method changes."""
        return Store(self.folder / f"{kind}-{name_for(_versioned(inputs, version))}")

    def stage(self, kind: str, inputs: Record, version: int = 1, announce: bool = False) -> "Store":
        """Begins the stage that depends on exactly `inputs`, or resumes it."""
        stage, inputs = self.find(kind, inputs, version), _versioned(inputs, version)
        if announce:
            _log.info("%s: %s %s", kind, self._status(stage, kind, inputs), stage.folder)
        stage.record("inputs", lambda: {"inputs": inputs})
        return stage

    def record(
        self, name: str, compute: Callable[[], Record], inputs: Record | None = None
    ) -> Record:
        """Returns `inputs | compute()` as JSON holds it, which is the same for every process."""
        path = self.folder / (f"{name}-{name_for(inputs)}.json" if inputs else f"{name}.json")
        if not path.exists():
            write_record(path, (inputs or {}) | compute())
        return read_record(path)

    def params(self, name: str, compute: Callable[[], Params]) -> Params:
        """Returns `compute()`, a result with arrays in it, as its file holds it."""
        if not (path := self.folder / name).exists():
            write_params(path, compute())
        return read_params(path)

    @property
    def inputs(self) -> Record:
        return read_record(self.folder / _INPUTS)["inputs"]

    def earlier_inputs(self, kind: str) -> list[Record]:
        """Returns the inputs of every stage of this `kind`, the newest last."""
        records = sorted(self.folder.glob(f"{kind}-*/{_INPUTS}"), key=modified)
        return [Store(record.parent).inputs for record in records]

    def _status(self, stage: "Store", kind: str, inputs: Record) -> str:
        if (stage.folder / _INPUTS).exists():
            return "continuing from earlier work in"
        if not (earlier := self.earlier_inputs(kind)):
            return "starting in"
        before, now = (
            flatten_dict(json.loads(json.dumps(i)), sep=".") for i in (earlier[-1], inputs)
        )
        changed = [key for key, value in now.items() if before.get(key) != value]
        return f"differs from earlier work in {', '.join(changed)}, so starting in"


@contextmanager
def locked_stage(
    workdir: str | Path | None, kind: str, inputs: Record, version: int = 1
) -> Iterator[Store]:
    """Opens a stage for one process at a time. Without a `workdir` it is deleted afterwards."""
    if several() and not workdir:
        raise UserError("With several processes, give a workdir= that all of them see.")
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(as_path(workdir or scratch))
        with locked(store.find(kind, inputs, version).folder / ".lock"):
            yield store.stage(kind, inputs, version)


def _versioned(inputs: Record, version: int) -> Record:
    return inputs if version == 1 else inputs | {"version": version}
