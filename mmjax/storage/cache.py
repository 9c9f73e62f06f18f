"""The user's cache folder: downloads, and arrays that are slow to compute."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pooch
from filelock import FileLock

from mmjax.errors import UserError
from mmjax.processes import by_leader
from mmjax.storage.files import locked, name_for
from mmjax.storage.paths import cache_folder
from mmjax.storage.tensors import Tensors, read_tensors, write_tensors
from mmjax.storage.transfer import transfer


def cached(kind: str, inputs: dict[str, Any], compute: Callable[[], Tensors]) -> Tensors:
    """Returns `compute()`, which must depend only on `inputs`. Those are stored beside it.

    Hosts may each have a cache, so all go by the leader's.
    """
    path = cache_folder() / kind / f"{name_for(inputs)}.safetensors"
    if not by_leader(path.exists):
        # The jobs of a sweep start together, and one of them does the work for all.
        with locked(path.with_suffix(".lock")):
            if not by_leader(path.exists):
                write_tensors(path, compute(), inputs)
    tensors, stored_inputs = by_leader(lambda: read_tensors(path))
    if name_for(stored_inputs) != path.stem:
        raise UserError(f"{path} was made from other inputs than its name says. Delete it.")
    return tensors


def download(url: str, sha256: str | None, folder: str) -> Path:
    """Returns the file at `url`, kept in that `folder` of the cache. Only a whole file is kept."""
    path = cache_folder() / folder / url.rpartition("/")[2]
    try:
        # Of processes that start together, one downloads. A filled cache may be read-only.
        with nullcontext() if path.exists() else FileLock(path.with_name(f".{path.name}.lock")):
            pooch.retrieve(url, sha256, path.name, path.parent, downloader=_downloader)
    except OSError as error:
        raise UserError(
            f"Cannot download {url} ({type(error).__name__}: {error}). "
            f"Run again, or fetch it yourself and save it as {path}."
        ) from error
    except ValueError as error:
        raise UserError(
            f"What {url} sent has the wrong checksum, and was not kept. "
            f"Run again, or save the file whose SHA-256 is {sha256} as {path}."
        ) from error
    return path


def _downloader(url: str, draft: str, _registry: object) -> None:
    transfer(url, Path(draft))
