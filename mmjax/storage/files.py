"""Files that are whole or absent, and records that carry a format version."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock

from mmjax.errors import UserError

FORMAT_VERSION = 1


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """Opens a file that replaces `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_record(path: Path, record: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(f"{encode_record(record)}\n".encode())


def read_record(path: Path) -> dict[str, Any]:
    return decode_record(path.read_bytes(), path)


def encode_record(record: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION} | record, indent=2, allow_nan=False)


def decode_record(text: str | bytes, path: Path) -> dict[str, Any]:
    """Reads what `encode_record` made, and refuses what a newer mmjax did."""
    try:
        record = json.loads(text)
        version = record["format_version"]
    except (ValueError, KeyError, TypeError):
        raise UserError(
            f"{path} is damaged, or mmjax did not write it. Move it away, or use another workdir."
        ) from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this mmjax reads up to {FORMAT_VERSION}. "
            "Upgrade mmjax to open it."
        )
    del record["format_version"]
    return record


def check_format(directory: Path) -> None:
    """Marks a new artefact's folder with the format version, or checks an existing one's."""
    path = directory / "format.json"
    if path.exists():
        read_record(path)
    else:
        write_record(path, {})


def name_for(inputs: dict[str, Any]) -> str:
    """Returns a name that changes whenever `inputs` do."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:12]


@contextmanager
def own_folder(workdir: str | Path, kind: str, inputs: dict[str, Any]) -> Iterator[Path]:
    """Locks a folder for work on exactly `inputs`, which other work neither reuses nor replaces."""
    folder = Path(workdir).expanduser() / f"{kind}-{name_for(inputs)}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        yield folder


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
