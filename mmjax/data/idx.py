"""The idx files of MNIST and Fashion-MNIST, gzipped or not."""

import gzip
import math
import re
from pathlib import Path

import numpy as np

from mmjax.data.arrays import as_dataset
from mmjax.data.dataset import Dataset, Source
from mmjax.data.mapped import check_expansion
from mmjax.data.reading import Reading
from mmjax.errors import UserError

IMAGES = re.compile(r"idx3[-.]ubyte(\.gz)?$")


def image_files(folder: Path) -> list[Path]:
    """Returns the idx image files in `folder`, once each where it also holds them unpacked."""
    paths = [path for path in folder.glob("[!.]*") if IMAGES.search(path.name) and path.is_file()]
    return sorted(p for p in paths if p.suffix != ".gz" or p.with_suffix("") not in paths)


def read_idx_folder(folder: Path) -> Source:
    paths = image_files(folder)
    test = [path for path in paths if re.search("t10k|test", path.name)]
    train = [path for path in paths if path not in test]
    if len(train) != 1 or len(test) > 1:
        names = ", ".join(path.name for path in paths)
        raise UserError(f"expected one training file among {names}. Give the path of one file.")
    return Source(_read_with_labels(train[0]), _read_with_labels(test[0]) if test else None)


def read_idx_file(path: Path, reading: Reading) -> Source:
    return Source(_read_with_labels(path))


def _read_with_labels(path: Path) -> Dataset:
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return as_dataset(_read(path), _read(labels).astype(int) if labels.exists() else None)


def _read(path: Path) -> np.ndarray:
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
