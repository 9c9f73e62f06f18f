"""CIFAR-10's original files: the Python or the binary version, packed or unpacked."""

import io
import pickle
import re
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from mmjax.data.arrays import as_dataset
from mmjax.data.dataset import Dataset, Source, concatenate
from mmjax.errors import UserError

_BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
_BATCH_NAME = re.compile(rf"({'|'.join(_BATCHES)})(\.bin)?")


def batch_files(folder: Path) -> list[Path]:
    """Returns the batches in `folder`, or in the folder that the archive unpacked into it."""
    paths = [*folder.glob("*_batch*"), *folder.glob("cifar-10-batches-*/*_batch*")]
    return sorted(path for path in paths if _BATCH_NAME.fullmatch(path.name))


def read_cifar_folder(folder: Path) -> Source:
    return _assemble({path.name: path.read_bytes() for path in batch_files(folder)})


def read_cifar_archive(path: Path) -> Source:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if _BATCH_NAME.fullmatch(name) and (file := archive.extractfile(member)):
                files[name] = file.read()
    if not files:
        raise UserError("it is not CIFAR-10's own archive. Unpack it, and give the folder.")
    return _assemble(files)


def _assemble(files: dict[str, bytes]) -> Source:
    batches = {name.removesuffix(".bin"): _parse(name, content) for name, content in files.items()}
    if missing := [name for name in _BATCHES if name not in batches]:
        raise UserError(f"CIFAR-10's {', '.join(missing)} is missing. Unpack the archive again.")
    *train, test = (batches[name] for name in _BATCHES)
    return Source(concatenate(train), test)


def _parse(name: str, content: bytes) -> Dataset:
    if name.endswith(".bin"):
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        batch = _ArrayUnpickler(io.BytesIO(content), encoding="latin1").load()
        pixels, labels = batch["data"], batch["labels"]
    return as_dataset(pixels.reshape(-1, 3, 32, 32), np.asarray(labels, int))


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and plain containers only, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
            "numpy.ndarray": np.ndarray,
            "numpy.dtype": np.dtype,
        }
        wanted = f"{module}.{name}".replace("._core.", ".core.")
        if wanted not in allowed:
            raise UserError(f"a batch would run {wanted}, which CIFAR-10's own files never do.")
        return allowed[wanted]
