"""Storage locations: local paths, and addresses in a bucket."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import cast

import platformdirs

from mmjax.errors import UserError


def as_path(location: str | Path) -> Path:
    """Returns a `Path`, or for gs://bucket/run an epath, which has the same methods.

    A local path is never an epath, which neither follows links nor escapes a glob's folder name.
    """
    if "://" not in str(location):
        return Path(location).expanduser()
    if not in_bucket(location):
        raise UserError(f"{location} is neither a local path nor a gs:// address.")
    if not find_spec("gcsfs"):
        raise UserError("A bucket needs mmjax's gcs extra: pip install 'mmjax[gcs]'.")
    import fsspec.config
    from etils import epath
    from etils.epath import gpath

    # A cached listing would hide what other processes and libraries have written since.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    # If TensorFlow is installed, epath prefers its file objects to gcsfs's, and caches that choice.
    # They lack methods that zipfile and hashlib need, and some builds lack gs://.
    os.environ["EPATH_USE_TF"] = "false"
    gpath._is_tf_installed.cache_clear()
    return cast(Path, epath.Path(location))


def cache_folder() -> Path:
    return Path(os.environ.get("MMJAX_CACHE") or platformdirs.user_cache_dir("mmjax")).expanduser()


def in_bucket(location: str | Path) -> bool:
    return str(location).startswith("gs://")


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def modified(path: Path) -> float:
    status = path.stat()
    return status.mtime if in_bucket(path) else status.st_mtime  # type: ignore[attr-defined]


def remove_tree(folder: Path) -> None:
    folder.rmtree() if in_bucket(folder) else shutil.rmtree(folder)  # type: ignore[attr-defined]


def upload(file: Path, address: Path, *, overwrite: bool) -> None:
    """Copies a local file into a bucket atomically. The bucket itself enforces `overwrite`."""
    from etils.epath.backend import fsspec_backend

    bucket = fsspec_backend.fs(address)
    bucket.put_file(str(file), str(address), mode="overwrite" if overwrite else "create")


@contextmanager
def local_file(path: Path) -> Iterator[Path]:
    """Yields `path`, or a local copy if it is in a bucket, for libraries that need a local file."""
    if not in_bucket(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, path.open("rb") as original:
        shutil.copyfileobj(original, copy)
        copy.flush()
        yield Path(copy.name)
