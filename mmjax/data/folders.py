"""Folders of images. Subfolders are classes, unless those at the top are named as splits."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from mmjax.data.classes import check_spellings
from mmjax.data.dataset import Dataset, Source
from mmjax.data.decoded import decoded
from mmjax.data.listed_labels import label_lists, listed_labels
from mmjax.data.picture_files import SUFFIXES, read_picture, upright_size
from mmjax.data.pictures import (
    RGB,
    as_rgb,
    check_depth,
    deep_range,
    grey_if_all_are,
    is_deep,
    of_one_size,
)
from mmjax.data.reading import Reading
from mmjax.errors import UserError

_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# The first of these that lies beside "train" is the test split.
_HELD_OUT = ("test", "val", "valid", "validation", "eval")
_SPLIT = re.compile(
    rf"(?P<before>.*[ _-])?(?P<split>train|{'|'.join(_HELD_OUT)})(ing)?(?P<after>[ _-].*|set)?"
)
_UNREAD = (".arw", ".cr2", ".cr3", ".dcm", ".dng", ".jxl", ".nef", ".psd", ".raf")
_DECODED_AT_ONCE = 32
# Bytes. A smaller file's time goes to Python, which runs one thread at a time.
_WORTH_A_THREAD = 30_000

_log = logging.getLogger(__name__)


def read_image_folder(folder: Path, reading: Reading) -> Source:
    paths = _image_paths(folder)
    if not paths:
        raise UserError(f"it holds no images ({', '.join(SUFFIXES)}) or known data files.")
    names = [_name(path) for path in paths]
    # An archive is often unpacked into a folder of its own name.
    while len({name[0] for name in names}) == 1 and min(map(len, names)) > 2:
        names = [name[1:] for name in names]
    if (is_test := _test_mask(names)) is None:
        is_test = np.zeros(len(paths), bool)
    else:
        names = [name[2:] if name[0] == name[1] else name[1:] for name in names]
    order, training = np.argsort(is_test, kind="stable"), int(np.sum(~is_test))
    images = _read_images([folder / paths[n] for n in order], reading)
    if lists := label_lists(folder, paths):
        listed = listed_labels(lists, [paths[n] for n in order])
        return Source.cut(Dataset(images, listed), training)
    classes = [names[n][0] if len(names[n]) > 1 else "" for n in order]
    if any(classes[:training]) and not all(classes[:training]):
        _log.warning(
            "%s is in no subfolder, so no image gets a class.", paths[order[classes.index("")]]
        )
    known, labels = np.unique(classes if all(classes) else classes[:training], return_inverse=True)
    if not all(known):
        return Source.cut(Dataset(images), training)
    check_spellings(known.tolist())
    return Source.cut(Dataset(images, labels), training)._replace(label_names=tuple(known.tolist()))


def _read_images(files: list[Path], reading: Reading) -> np.ndarray:
    if reading.max_side and not (reading.image_size or reading.crop):
        first = upright_size(files[0])
        if max(first) > reading.max_side or any(upright_size(file) != first for file in files):
            reading = reading._replace(image_size=reading.max_side)
            _log.info(
                "Pictures are cropped to squares of side %d. data.image_size sets another.",
                reading.max_side,
            )
    deep_ranges, animations = [], []

    def read(file: Path) -> tuple[Path, RGB]:
        image = as_rgb(file, picture := read_picture(file), reading)
        if is_deep(picture) and not reading.pixel_range:
            deep_ranges.append(deep_range(picture))
        if picture.info.get("animated"):
            animations.append(file)
        return file, image

    def named() -> Iterator[tuple[Path, RGB]]:
        if files[0].stat().st_size < _WORTH_A_THREAD:
            yield from map(read, files)
            return
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as decoders:
            for start in range(0, len(files), _DECODED_AT_ONCE):
                yield from decoders.map(read, files[start : start + _DECODED_AT_ONCE])

    def parts() -> Iterator[Dataset]:
        yield from (Dataset(image[None]) for image in of_one_size(named(), len(files)))
        # Here, so that pictures which are refused never reach the cache.
        if deep_ranges:
            check_depth(deep_ranges)
            _log.warning("Pictures of 16 bits are scaled to 8, %d in all.", len(deep_ranges))
        if animations:
            _log.warning("Animations, such as %s, give only their first frame.", min(animations))

    return grey_if_all_are(decoded(files, reading, parts()).examples)


def _test_mask(names: list[tuple[str, ...]]) -> Bool[np.ndarray, " count"] | None:
    """Marks the test images, or returns None if the top folders are not splits."""
    tops = [name[0].lower() for name in names]
    # Such as Training and Testing, seg_train and seg_test, or train_64x64 and valid_64x64.
    found = {top: _SPLIT.fullmatch(top) for top in set(tops)}
    if len({match and (match["before"], match["after"]) for match in found.values()}) == 1:
        tops = [match["split"] if (match := found[top]) else top for top in tops]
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
        paths += [inner / name for name in names if name.lower().endswith(SUFFIXES + _UNREAD)]
    if unread := [path for path in paths if path.suffix.lower() in _UNREAD]:
        _log.warning("Skipped %d pictures in formats such as that of %s.", len(unread), unread[0])
    return sorted(set(paths) - set(unread), key=_name)


def _name(path: Path) -> tuple[str, ...]:
    """macOS stores an accent apart from its letter, which would sort otherwise."""
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)
