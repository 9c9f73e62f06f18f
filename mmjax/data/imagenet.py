"""The original files of downsampled ImageNet, pickled or as .npz, once they are unzipped."""

import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mmjax.data.arrays import read_member
from mmjax.data.dataset import Dataset, Source, Subset
from mmjax.data.decoded import decoded
from mmjax.data.pickles import read_batch
from mmjax.errors import UserError

_TRAIN, _TEST = [f"train_data_batch_{n}" for n in range(1, 11)], "val_data"
_NAME = re.compile(rf"(train_data_batch_\d+|{_TEST})(\.npz)?")


def batch_files(folder: Path) -> list[Path]:
    """Returns the batches in `folder`, and in those that the archives unpacked into it."""
    paths = [*folder.glob("*_data*"), *folder.glob("[Ii]magenet*/*_data*")]
    return sorted(path for path in paths if _NAME.fullmatch(path.name) and path.is_file())


def read_imagenet_folder(folder: Path) -> Source:
    files = {path.stem: path for path in batch_files(folder)}
    if missing := [name for name in _TRAIN if name not in files]:
        raise UserError(f"ImageNet's {missing[0]} is missing. Unzip all its training parts there.")
    train = _read([files[name] for name in _TRAIN])
    return Source(train, _read([files[_TEST]]) if _TEST in files else None)


def _read(paths: list[Path]) -> Dataset:
    return decoded(paths, "imagenet", _parts(paths))


def _parts(paths: list[Path]) -> Iterator[Dataset]:
    sides = set()
    for path in paths:
        if path.suffix:
            planes, labels = read_member(path, "data"), read_member(path, "labels")
        else:
            with path.open("rb") as file:
                planes, labels = read_batch(file)
        sides.add(side := math.isqrt(planes.shape[-1] // 3))
        if len(sides) > 1 or (planes.shape, planes.dtype) != ((len(labels), 3 * side**2), np.uint8):
            raise UserError(f"{path.name} holds {planes.shape} values, unlike ImageNet's batches.")
        done = 0
        for rows in Subset.whole(Dataset(planes)).batches():
            images = rows.reshape(-1, 3, side, side).transpose(0, 2, 3, 1)
            # Their classes count from 1.
            yield Dataset(images, labels[done : (done := done + len(rows))] - 1)
