"""Keeps compiled programs between commands, in JAX's persistent cache.

JAX's own size limit is not used: it keeps a second file for each program, and stops caching once
such a file is lost. JAX also never replaces a program that it can't read.
"""

import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mmjax.storage.paths import cache_folder

_MAX_BYTES = 2 * 2**30
_UNREADABLE = r"Error reading persistent compilation cache entry for '(.*?)'"


@contextmanager
def keeping_compilations() -> Iterator[None]:
    """Caches what is compiled inside it, unless the user has set up a cache of their own."""
    # JAX reads these variables when it is imported.
    if "jax" not in sys.modules:
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    limit = int(os.environ.get("JAX_COMPILATION_CACHE_MAX_SIZE", _MAX_BYTES))
    if "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ or not limit:
        yield
        return
    folder = cache_folder() / "compiled"
    os.environ.update(JAX_COMPILATION_CACHE_DIR=str(folder), JAX_COMPILATION_CACHE_MAX_SIZE="-1")
    try:
        with _replacing_unreadable(folder):
            yield
    finally:
        if limit > 0:
            trim(folder, limit)


def trim(folder: Path, max_bytes: int) -> None:
    """Deletes the least recently used files, until the rest fit in `max_bytes`."""
    # Another command may be trimming too.
    with suppress(OSError):
        files = {path: path.stat() for path in folder.iterdir()}
        excess = sum(status.st_size for status in files.values()) - max_bytes
        for path in sorted(files, key=lambda path: max(files[path].st_atime, files[path].st_mtime)):
            if excess <= 0:
                break
            path.unlink(missing_ok=True)
            excess -= files[path].st_size


@contextmanager
def _replacing_unreadable(folder: Path) -> Iterator[None]:
    """Deletes any cached program that JAX can't read, so that JAX compiles and stores it again."""
    show = warnings.showwarning

    def delete_or_show(message: Warning | str, *details: Any, **more: Any) -> None:
        if not (unreadable := re.match(_UNREADABLE, str(message))):
            show(message, *details, **more)
            return
        # The warning gives only the function's name, so all its programs are deleted.
        with suppress(OSError):
            for path in folder.iterdir():
                if path.name.startswith(f"{unreadable[1]}-"):
                    path.unlink(missing_ok=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREADABLE)
        warnings.showwarning = delete_or_show
        yield
