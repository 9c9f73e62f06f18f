"""Folders of images. Subfolders are classes, unless those at the top are named as splits."""

import os
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from mmjax.data.dataset import Dataset, Source, Subset
from mmjax.data.decoded import decoded
from mmjax.data.picture_files import SUFFIXES, opened, read_picture, upright_size
from mmjax.data.pictures import RGB, as_rgb, grey_if_all_are, is_deep, of_one_size
from mmjax.data.reading import Reading
from mmjax.errors import UserError

_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")
# The first of these that lies beside "train" is the test split.
_HELD_OUT = ("test", "val", "valid", "validation")
_DECODED_AT_ONCE = 32
# Bytes. A smaller file's time goes to Python, which runs one thread at a time.
_WORTH_A_THREAD = 30_000


def read_image_folder(folder: Path, reading: Reading) -> Source:
    paths = _image_paths(folder)
    if not paths:
        raise UserError(f"it holds no images ({', '.join(SUFFIXES)}) or known data files.")
    names = [_name(path) for path in paths]
    # An archive is often unpacked into a folder of its own name.
    while len({name[0] for name in names}) == 1 and min(map(len, names)) > 2:
        names = [name[1:] for name in names]
    is_test = _test_mask(names)
    folders = [name[is_test is not None : -1] for name in names]
    labels = np.unique([f[0] for f in folders], return_inverse=True)[1] if all(folders) else None
    is_test = np.zeros(len(paths), bool) if is_test is None else is_test
    order = np.argsort(is_test, kind="stable")
    images = _read_images([folder / paths[n] for n in order], reading)
    whole = Dataset(images, None if labels is None else labels[order])
    return Source.cut(whole, int(np.sum(~is_test)))


def _read_images(files: list[Path], reading: Reading) -> np.ndarray:
    if reading.max_side and not (reading.image_size or reading.crop):
        first = upright_size(files[0])
        if max(first) > reading.max_side or any(upright_size(file) != first for file in files):
            reading = reading._replace(image_size=reading.max_side)

    def read(file: Path) -> tuple[Path, RGB]:
        return file, as_rgb(file, read_picture(file), reading)

    def named() -> Iterator[tuple[Path, RGB]]:
        if files[0].stat().st_size < _WORTH_A_THREAD:
            yield from map(read, files)
            return
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as decoders:
            for start in range(0, len(files), _DECODED_AT_ONCE):
                yield from decoders.map(read, files[start : start + _DECODED_AT_ONCE])

    def parts() -> Iterator[Dataset]:
        yield from (Dataset(image[None]) for image in of_one_size(named(), len(files)))

    images = grey_if_all_are(decoded(files, reading, parts()).examples)
    with opened(files[0]) as picture:
        unscaled = is_deep(picture) and not reading.pixel_range
    if unscaled and all(batch.max() <= 16 for batch in Subset.whole(Dataset(images)).batches()):
        raise UserError(
            "its 16-bit pictures use 12 bits or fewer, and would be nearly black. "
            "Set data.pixel_range to the values of black and white, such as 0,4095."
        )
    return images


def _test_mask(names: list[tuple[str, ...]]) -> Bool[np.ndarray, " count"] | None:
    """Marks the test images, or returns None if the top folders are not splits."""
    # Downsampled ImageNet's are train_64x64 and valid_64x64.
    tops = [re.sub(r"_\d+x\d+$", "", name[0].lower()) for name in names]
    held_out = [name for name in _HELD_OUT if name in tops]
    others = sorted(set(tops) - {"train", *held_out})
    # "train" may also be one class among others.
    if "train" not in tops or (others and not held_out):
        return None
    if others:
        raise UserError(f"{others[0]} lies beside the train and {held_out[0]} folders. Move it.")
    return np.isin(tops, held_out[:1])


def _image_paths(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    paths, visited = [], set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        # A link may lead back to a folder that has been read.
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        inner = Path(parent).relative_to(folder)
        names = (name for name in files if not name.startswith(_HIDDEN))
        paths += [inner / name for name in names if name.lower().endswith(SUFFIXES)]
    return sorted(paths, key=_name)


def _name(path: Path) -> tuple[str, ...]:
    """macOS stores an accent apart from its letter, which would sort otherwise."""
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)
