"""CIFAR-10's original files: the Python or the binary version, packed or unpacked."""

import io
import re
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np

from mmjax.data.arrays import as_dataset
from mmjax.data.dataset import Dataset, Source, concatenate
from mmjax.data.mapped import check_expansion
from mmjax.data.pickles import read_batch
from mmjax.data.reading import Reading
from mmjax.errors import UserError

_BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
_BATCH_NAME = re.compile(rf"({'|'.join(_BATCHES)})(\.bin)?")


def batch_files(folder: Path) -> list[Path]:
    """Returns the batches in `folder`, or in the folder that the archive unpacked into it."""
    paths = [*folder.glob("*_batch*"), *folder.glob("cifar-10-batches-*/*_batch*")]
    return sorted(path for path in paths if _BATCH_NAME.fullmatch(path.name))


def read_cifar_folder(folder: Path) -> Source:
    return _assemble({path.name: path.read_bytes() for path in batch_files(folder)})


def read_cifar_archive(path: Path, reading: Reading) -> Source:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            check_expansion(path, member.offset_data + member.size)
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
        pixels, labels = read_batch(io.BytesIO(content))
    return as_dataset(pixels.reshape(-1, 3, 32, 32), np.asarray(labels, int))
