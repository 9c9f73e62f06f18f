"""Places to keep things: local paths, and addresses in a bucket."""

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


def as_path(place: str | Path) -> Path:
    """An address such as gs://bucket/run gets orbax's path type, which has pathlib's methods.

    A local one doesn't, since that type neither follows links nor escapes a glob's folder.
    """
    if "://" not in str(place):
        return Path(place).expanduser()
    if not in_bucket(place):
        raise UserError(f"{place} is neither a local path nor a gs:// address.")
    if not find_spec("gcsfs"):
        raise UserError("A bucket needs mmjax's gcs extra: pip install 'mmjax[gcs]'.")
    import fsspec.config
    from etils import epath
    from etils.epath import gpath

    # A remembered listing would hide what other processes and libraries have written since.
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    # Wherever TensorFlow is installed, epath prefers its files to gcsfs's, and remembers that.
    # They lack methods that zipfile and hashlib need, and not every build knows gs://.
    os.environ["EPATH_USE_TF"] = "false"
    gpath._is_tf_installed.cache_clear()
    return cast(Path, epath.Path(place))


def cache_folder() -> Path:
    return Path(os.environ.get("MMJAX_CACHE") or platformdirs.user_cache_dir("mmjax")).expanduser()


def in_bucket(place: str | Path) -> bool:
    return str(place).startswith("gs://")


def absolute(path: Path) -> Path:
    return path if in_bucket(path) else path.resolve()


def modified(path: Path) -> float:
    status = path.stat()
    return status.mtime if in_bucket(path) else status.st_mtime  # type: ignore[attr-defined]


def remove_tree(folder: Path) -> None:
    folder.rmtree() if in_bucket(folder) else shutil.rmtree(folder)  # type: ignore[attr-defined]


def upload(file: Path, address: Path, *, overwrite: bool) -> None:
    """Copies a local file into a bucket, where it appears whole. The bucket checks `overwrite`."""
    from etils.epath.backend import fsspec_backend

    bucket = fsspec_backend.fs(address)
    bucket.put_file(str(file), str(address), mode="overwrite" if overwrite else "create")


@contextmanager
def local_file(path: Path) -> Iterator[Path]:
    """Yields `path`, or a copy of it on this machine for libraries that know no buckets."""
    if not in_bucket(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, path.open("rb") as original:
        shutil.copyfileobj(original, copy)
        copy.flush()
        yield Path(copy.name)
