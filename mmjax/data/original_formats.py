"""The original file formats of CIFAR-10, downsampled ImageNet, MNIST and Fashion-MNIST."""

import gzip
import io
import math
import re
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from mmjax.data.arrays import as_dataset, read_member
from mmjax.data.dataset import Dataset, Source, concatenate, in_batches
from mmjax.data.decoded import decoded
from mmjax.data.mapped import check_expansion
from mmjax.data.reading import Reading
from mmjax.errors import UserError
from mmjax.storage.pickles import unpickle

_CIFAR_BATCHES = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
_CIFAR_NAME = re.compile(rf"({'|'.join(_CIFAR_BATCHES)})(\.bin)?")

_IMAGENET_TRAIN = [f"train_data_batch_{n}" for n in range(1, 11)]
_IMAGENET_NAME = re.compile(r"(train_data_batch_\d+|val_data)(\.npz)?")

_IDX_IMAGES = re.compile(r"idx3[-.]ubyte(\.gz)?$")


def read_folder(folder: Path) -> Source | None:
    """Reads a folder that holds one of these formats. Returns None for any other folder."""
    if paths := _idx_files(folder):
        return _idx_source(paths)
    if paths := _batch_files(folder, "cifar-10-batches-*", _CIFAR_NAME):
        return _cifar_source({path.name: path.read_bytes() for path in paths})
    if paths := _batch_files(folder, "[Ii]magenet*", _IMAGENET_NAME):
        return _imagenet_source({path.stem: path for path in paths})
    return None


def _batch_files(folder: Path, unpacked: str, name: re.Pattern[str]) -> list[Path]:
    """Returns the files called `name` in `folder`, and in subfolders that match `unpacked`."""
    paths = [*folder.glob("*_*"), *folder.glob(f"{unpacked}/*")]
    return sorted(path for path in paths if name.fullmatch(path.name) and path.is_file())


def read_cifar_archive(path: Path, reading: Reading) -> Source:
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            check_expansion(path, member.offset_data + member.size)
            name = PurePosixPath(member.name).name
            if _CIFAR_NAME.fullmatch(name) and (file := archive.extractfile(member)):
                files[name] = file.read()
    if not files:
        raise UserError("it is not CIFAR-10's own archive. Unpack it, and give the folder.")
    return _cifar_source(files)


def _cifar_source(files: dict[str, bytes]) -> Source:
    batches = {name.removesuffix(".bin"): _cifar_batch(name, raw) for name, raw in files.items()}
    if missing := [name for name in _CIFAR_BATCHES if name not in batches]:
        raise UserError(f"CIFAR-10's {', '.join(missing)} is missing. Unpack the archive again.")
    *train, test = (batches[name] for name in _CIFAR_BATCHES)
    return Source(concatenate(train), test)


def _cifar_batch(name: str, content: bytes) -> Dataset:
    if name.endswith(".bin"):
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        pixels, labels = records[:, 1:], records[:, 0]
    else:
        pixels, labels = _read_pickled_batch(io.BytesIO(content))
    return as_dataset(pixels.reshape(-1, 3, 32, 32), np.asarray(labels, int))


def _imagenet_source(files: dict[str, Path]) -> Source:
    def read(names: list[str]) -> Dataset:
        paths = [files[name] for name in names]
        return decoded(paths, "imagenet", _imagenet_batches(paths))

    if missing := [name for name in _IMAGENET_TRAIN if name not in files]:
        raise UserError(f"ImageNet's {missing[0]} is missing. Unzip all its training parts there.")
    return Source(read(_IMAGENET_TRAIN), read(["val_data"]) if "val_data" in files else None)


def _imagenet_batches(paths: list[Path]) -> Iterator[Dataset]:
    sides = set()
    for path in paths:
        if path.suffix:
            planes, labels = read_member(path, "data"), read_member(path, "labels")
        else:
            with path.open("rb") as file:
                planes, labels = _read_pickled_batch(file)
        sides.add(side := math.isqrt(planes.shape[-1] // 3))
        if len(sides) > 1 or (planes.shape, planes.dtype) != ((len(labels), 3 * side**2), np.uint8):
            raise UserError(f"{path.name} holds {planes.shape} values, unlike ImageNet's batches.")
        done = 0
        for rows in in_batches(planes):
            images = rows.reshape(-1, 3, side, side).transpose(0, 2, 3, 1)
            # ImageNet's labels start at 1.
            yield Dataset(images, labels[done : (done := done + len(rows))] - 1)


def _idx_files(folder: Path) -> list[Path]:
    """Returns the idx image files in `folder`, without gzipped copies of unpacked files."""
    paths = [p for p in folder.glob("[!.]*") if _IDX_IMAGES.search(p.name) and p.is_file()]
    return sorted(p for p in paths if p.suffix != ".gz" or p.with_suffix("") not in paths)


def _idx_source(paths: list[Path]) -> Source:
    test = [path for path in paths if re.search("t10k|test", path.name)]
    train = [path for path in paths if path not in test]
    if len(train) != 1 or len(test) > 1:
        names = ", ".join(path.name for path in paths)
        raise UserError(f"expected one training file among {names}. Give the path of one file.")
    return Source(_read_idx_with_labels(train[0]), _read_idx_with_labels(test[0]) if test else None)


def read_idx_file(path: Path, reading: Reading) -> Source:
    return Source(_read_idx_with_labels(path))


def _read_idx_with_labels(path: Path) -> Dataset:
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return as_dataset(_read_idx(path), _read_idx(labels).astype(int) if labels.exists() else None)


def _read_idx(path: Path) -> np.ndarray:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        if len(start := file.read(4)) < 4 or start[:3] != b"\0\0\x08":
            raise UserError(f"{path.name} is not an idx file of bytes.")
        size = math.prod(shape := np.frombuffer(file.read(4 * start[3]), ">u4").tolist())
        check_expansion(path, size)
        values = np.frombuffer(file.read(size + 1), np.uint8)
    if len(values) != size:
        found = len(values) if len(values) < size else "more"
        raise UserError(f"{path.name} should hold {size} values, not {found}.")
    return values.reshape(shape)


def _read_pickled_batch(file: IO[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the pixel rows and the labels of a CIFAR-10 or ImageNet batch."""
    batch = unpickle(file, _numpy_only)
    if not (isinstance(batch, dict) and {"data", "labels"} <= set(batch)):
        raise UserError("a batch lacks its data or its labels. Unpack the archive again.")
    return np.asarray(batch["data"]), np.asarray(batch["labels"], int)


def _numpy_only(name: str) -> Any:
    allowed = {
        "numpy.core.multiarray._reconstruct": np.empty(0).__reduce__()[0],
        "numpy.core.multiarray.scalar": np.uint8(0).__reduce__()[0],
        "numpy.ndarray": np.ndarray,
        "numpy.dtype": np.dtype,
    }
    wanted = name.replace("._core.", ".core.")
    if wanted not in allowed:
        raise UserError(f"a batch would run {wanted}, which the original files never do.")
    return allowed[wanted]
