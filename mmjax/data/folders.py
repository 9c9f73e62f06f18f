"""Folders of images. Subfolders are classes, unless the top ones are named as splits."""

import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from mmjax.data import images
from mmjax.data.classes import check_spellings
from mmjax.data.dataset import Dataset, Source
from mmjax.data.decoded import decoded
from mmjax.data.image_files import SUFFIXES, read_image, upright_size
from mmjax.data.reading import Reading
from mmjax.errors import UserError

_HIDDEN = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")
# The test split is the first of these folders that exists beside "train".
_HELD_OUT = ("test", "val", "valid", "validation", "eval")
_SPLIT = re.compile(
    rf"(?P<before>.*[ _-])?(?P<split>train|{'|'.join(_HELD_OUT)})(ing)?(?P<after>[ _-].*|set)?"
)
_UNSUPPORTED = (".arw", ".cr2", ".cr3", ".dcm", ".dng", ".jxl", ".nef", ".psd", ".raf")
_DECODED_AT_ONCE = 32
# Threads help only with larger files. Decoding a small file is mostly Python, under the GIL.
_MIN_BYTES_FOR_THREADS = 30_000

_LABEL_FILE = "dataset.json"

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
    pixels = _read_images([folder / paths[n] for n in order], reading)
    if lists := _label_lists(folder, paths):
        listed = _listed_labels(lists, [paths[n] for n in order])
        return Source.cut(Dataset(pixels, listed), training)
    classes = [names[n][0] if len(names[n]) > 1 else "" for n in order]
    if any(classes[:training]) and not all(classes[:training]):
        loose = paths[order[classes.index("")]]
        _log.warning("%s is in no subfolder, so no image gets a class.", loose)
    known, labels = np.unique(classes if all(classes) else classes[:training], return_inverse=True)
    if not all(known):
        return Source.cut(Dataset(pixels), training)
    check_spellings(known.tolist())
    return Source.cut(Dataset(pixels, labels), training)._replace(label_names=tuple(known.tolist()))


def _read_images(files: list[Path], reading: Reading) -> np.ndarray:
    if reading.max_side and not (reading.image_size or reading.crop):
        first = upright_size(files[0])
        if max(first) > reading.max_side or any(upright_size(file) != first for file in files):
            reading = reading._replace(image_size=reading.max_side)
            _log.info(
                "Images are cropped to squares of side %d. data.image_size sets another side.",
                reading.max_side,
            )
    ranges_16_bit, animations = [], []

    def read(file: Path) -> tuple[Path, images.RGB]:
        rgb = images.as_rgb(file, image := read_image(file), reading)
        if images.is_high_depth(image) and not reading.pixel_range:
            ranges_16_bit.append(images.value_range(image))
        if image.info.get("animated"):
            animations.append(file)
        return file, rgb

    def named() -> Iterator[tuple[Path, images.RGB]]:
        if files[0].stat().st_size < _MIN_BYTES_FOR_THREADS:
            yield from map(read, files)
            return
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as decoders:
            for start in range(0, len(files), _DECODED_AT_ONCE):
                yield from decoders.map(read, files[start : start + _DECODED_AT_ONCE])

    def parts() -> Iterator[Dataset]:
        yield from (Dataset(image[None]) for image in images.of_one_size(named(), len(files)))
        # Checked inside the generator, so that refused images never reach the cache.
        if ranges_16_bit:
            images.check_depth(ranges_16_bit)
            _log.warning(
                "Images with 16 bits were scaled to 8 bits, %d in all.", len(ranges_16_bit)
            )
        if animations:
            _log.warning("Animations, such as %s, give only their first frame.", min(animations))

    return images.drop_colour_if_grey(decoded(files, reading, parts()).examples)


def _test_mask(names: list[tuple[str, ...]]) -> Bool[np.ndarray, " count"] | None:
    """Returns True for each test image, or None if the top folders are not splits."""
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
        paths += [inner / name for name in names if name.lower().endswith(SUFFIXES + _UNSUPPORTED)]
    if skipped := [path for path in paths if path.suffix.lower() in _UNSUPPORTED]:
        _log.warning(
            "Skipped %d images in unsupported formats, such as %s.", len(skipped), skipped[0]
        )
    return sorted(set(paths) - set(skipped), key=_name)


def _name(path: Path) -> tuple[str, ...]:
    """Returns a path's parts in Unicode NFC. macOS decomposes accents, which changes the order."""
    return tuple(unicodedata.normalize("NFC", part) for part in path.parts)


def _label_lists(folder: Path, paths: Sequence[Path]) -> dict[Path, list[Any]]:
    """Returns the [file name, label] pairs of each dataset.json above `paths`, by its subfolder.

    EDM's and StyleGAN's tools write this file beside their numbered folders of images.
    """
    lists = {}
    parents = {path.parent for path in paths}
    for inner in sorted(parents.union(*(parent.parents for parent in parents))):
        if not (file := folder / inner / _LABEL_FILE).is_file():
            continue
        try:
            record = json.loads(file.read_bytes())
        except ValueError as error:
            raise UserError(f"{file} is not valid JSON ({error}). Correct it.") from None
        # Other tools use the same file name for other things.
        pairs = record.get("labels", {}) if isinstance(record, dict) else {}
        if pairs is None or (isinstance(pairs, list) and all(map(_is_pair, pairs))):
            lists[inner] = pairs or []
    return lists


def _listed_labels(
    lists: dict[Path, list[Any]], paths: Sequence[Path]
) -> Int[np.ndarray, " count"] | None:
    """Returns the class of each of `paths`, or None if the lists have no classes."""
    listed = {
        _name(inner / name.replace("\\", "/")): label
        for inner, pairs in lists.items()
        for name, label in pairs
    }
    if not listed:
        return None
    if missing := [path for path in paths if _name(path) not in listed]:
        raise UserError(f"{_LABEL_FILE} has no label for {missing[0]}. Add one.")
    labels = [listed[_name(path)] for path in paths]
    if not all(isinstance(label, int | str) for label in labels):
        _log.warning("The labels in %s are not classes, so no image gets a class.", _LABEL_FILE)
        return None
    return np.array(labels)


def _is_pair(entry: object) -> bool:
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
