"""Files that are whole or absent, and records that carry a format version."""

import errno
import hashlib
import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from mmjax.errors import UserError
from mmjax.processes import by_leader, leads, wait_for_all
from mmjax.storage.paths import in_bucket, upload

FORMAT_VERSION = 2
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class _Nowhere(io.RawIOBase):
    """Unlike the null device, it doesn't claim that it can seek, which misleads zipfile."""

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        return len(content)


@contextmanager
def atomic_write(path: Path, *, overwrite: bool = True) -> Iterator[IO[bytes]]:
    """Opens a file that appears at `path` only once it is complete. Only the leader's is kept.

    Of writers that overlap, one's whole file is left. Without `overwrite`, all others are refused.
    """
    # The draft makes folders, which a slower process must not take for earlier work.
    wait_for_all()
    try:
        if not leads():
            with io.BufferedWriter(_Nowhere()) as nowhere:
                yield nowhere
            by_leader(lambda: None)
            return
        with _draft_of(path) as draft:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            by_leader(partial(_publish, draft, path, overwrite))
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise cannot_write(path, error.strerror) from error
        raise


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Yields a local path that no other writer has, on the same file system if `path` is local."""
    if in_bucket(path):
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "draft")
        return
    drafts = path.with_name(f".{path.name}.drafts")
    drafts.mkdir(parents=True, exist_ok=True)
    draft = drafts / uuid.uuid4().hex
    try:
        yield draft
        # The other drafts are those of killed writers, and of writers that have lost to this one.
        shutil.rmtree(drafts, ignore_errors=True)
    finally:
        with suppress(OSError):
            draft.unlink(missing_ok=True)
            drafts.rmdir()


def _publish(draft: Path, path: Path, overwrite: bool) -> None:
    try:
        if in_bucket(path):
            upload(draft, path, overwrite=overwrite)
        elif overwrite:
            draft.replace(path)
        else:
            _link(draft, path)
    except (FileExistsError, FileNotFoundError) as error:
        if not path.exists():
            raise
        raise UserError(
            f"Another process wrote {path} first, and that file was kept. Give another path."
        ) from error


def _link(draft: Path, path: Path) -> None:
    """Gives `draft` the name `path`. Unlike renaming, that fails if the name is taken."""
    try:
        path.hardlink_to(draft)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        # FAT and some network drives have no hard links, so an empty file reserves the name.
        path.touch(exist_ok=False)
        draft.replace(path)


def cannot_write(path: Path, cause: object) -> UserError:
    return UserError(
        f"Cannot write {path} ({str(cause)[:200]}). If the disk is full, free some space and run "
        "again: finished work is kept."
    )


def remove(*paths: Path) -> None:
    for path in paths:
        by_leader(partial(path.unlink, missing_ok=True))


@contextmanager
def locked(path: Path, busy: str = "") -> Iterator[None]:
    """Holds a lock that ends with the process, however it ends. A bucket has no locks.

    It waits for a lock that is taken, unless there is a message for that.
    """

    def acquire() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(path).acquire(blocking=not busy))
        except Timeout:
            raise UserError(busy) from None

    with ExitStack() as held:
        if not in_bucket(path):
            by_leader(acquire)
        yield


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


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
