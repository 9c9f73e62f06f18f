"""Folders of images. Subfolders are classes, unless those at the top are named as splits."""

import os
from pathlib import Path

import numpy as np
from jaxtyping import Bool
from PIL import Image, ImageOps

from mmjax.data.dataset import Dataset, Source
from mmjax.data.pictures import Framing, stack_pictures
from mmjax.errors import UserError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_HIDDEN = (".", "__MACOSX")
# The first of these that lies beside "train" is the test split.
_HELD_OUT = ("test", "val", "valid", "validation")


def read_image_folder(folder: Path, framing: Framing) -> Source:
    paths = _image_paths(folder)
    if not paths:
        raise UserError(f"it holds no images ({', '.join(sorted(_SUFFIXES))}) or known data files.")
    is_test = _test_mask(paths)
    folders = [path.parts[is_test is not None : -1] for path in paths]
    labels = np.unique([f[0] for f in folders], return_inverse=True)[1] if all(folders) else None
    images = stack_pictures(((p, open_picture(folder / p)) for p in paths), len(paths), framing)
    if is_test is None or not is_test.any():
        return Source(Dataset(images, labels))
    masks = (~is_test, is_test)
    return Source(*(Dataset(images[m], None if labels is None else labels[m]) for m in masks))


def _test_mask(paths: list[Path]) -> Bool[np.ndarray, " count"] | None:
    """Marks the test images, or returns None if the top folders are not splits."""
    tops = [path.parts[0].lower() for path in paths]
    held_out = [name for name in _HELD_OUT if name in tops]
    others = sorted(set(tops) - {"train", *held_out})
    # "train" may also be one class among others.
    if "train" not in tops or (others and not held_out):
        return None
    if others:
        raise UserError(f"{others[0]} lies beside the train and {held_out[0]} folders. Move it.")
    return np.isin(tops, held_out[:1])


def _image_paths(folder: Path) -> list[Path]:
    paths, visited = [], set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        # A link may lead back to a folder that has been read.
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(_HIDDEN))
        found = (Path(parent, name) for name in files if not name.startswith(_HIDDEN))
        paths += [path.relative_to(folder) for path in found if path.suffix.lower() in _SUFFIXES]
    return sorted(paths, key=lambda path: path.parts)


def open_picture(path: Path) -> Image.Image:
    try:
        with Image.open(path) as file:
            return ImageOps.exif_transpose(file)
    except (OSError, Image.DecompressionBombError) as error:
        raise UserError(f"{path} is damaged ({error}). Replace or remove it.") from None
