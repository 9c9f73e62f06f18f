"""Folders of images. Subfolders are classes, unless those at the top are named as splits."""

import os
from pathlib import Path

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from mmjax.data.dataset import Dataset, Source
from mmjax.errors import UserError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
_HIDDEN = (".", "__MACOSX")
# The first of these that lies beside "train" is the test split.
_HELD_OUT = ("test", "val", "valid", "validation")


def read_image_folder(folder: Path, image_size: int | None) -> Source:
    """Reads every image. With `image_size`, each is cropped to its central square and resized."""
    paths = _image_paths(folder)
    if not paths:
        raise UserError(f"it holds no images ({', '.join(sorted(_SUFFIXES))}) or known data files.")
    is_test = _test_mask(paths)
    folders = [path.parts[is_test is not None : -1] for path in paths]
    labels = np.unique([f[0] for f in folders], return_inverse=True)[1] if all(folders) else None
    images = _stack(folder, paths, image_size)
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


def _stack(
    folder: Path, paths: list[Path], image_size: int | None
) -> UInt8[np.ndarray, "count height width channels"]:
    images: list[np.ndarray] = []
    for path in tqdm(paths, "Reading images", delay=2, disable=None, leave=False):
        try:
            images.append(_decode(folder / path, image_size))
        except (OSError, Image.DecompressionBombError) as error:
            raise UserError(f"{path} is damaged ({error}). Replace or remove it.") from None
        if images[-1].shape[:2] != images[0].shape[:2]:
            first, this = ("{1}x{0}".format(*image.shape) for image in (images[0], images[-1]))
            raise UserError(
                f"{paths[0]} is {first} but {path} is {this}. "
                "Set data.image_size (image_size= in load_data) to crop and resize them all."
            )
    # Grey pictures give one channel, whichever way they were saved.
    if all((image == image[..., :1]).all() for image in images):
        images = [image[..., :1] for image in images]
    return np.stack(images)


def _decode(path: Path, image_size: int | None) -> UInt8[np.ndarray, "height width 3"]:
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white rather than scale it.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise UserError(
            f"{path} has floating-point pixels of unknown range. Save it as 8 or 16 bit."
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if image_size:
        image = ImageOps.fit(image, (image_size, image_size), Image.Resampling.LANCZOS)
    return np.asarray(image)
