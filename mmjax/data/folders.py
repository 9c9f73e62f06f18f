"""Folders of images. Subfolders are classes, except for `train` and `test` at the top."""

from pathlib import Path

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from mmjax.data.dataset import Dataset, Source
from mmjax.errors import UserError

_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def read_image_folder(folder: Path, image_size: int | None) -> Source:
    """Reads every image. With `image_size`, each is cropped to its central square and resized."""
    paths = _image_paths(folder)
    if not paths:
        raise UserError(f"it holds no images ({', '.join(sorted(_SUFFIXES))}) or known data files.")
    images = _stack(folder, paths, image_size)
    tops = np.array([path.parts[0] for path in paths])
    has_splits = set(tops) in [{"train"}, {"train", "test"}]
    folders = [path.parts[has_splits:-1] for path in paths]
    labels = np.unique([f[0] for f in folders], return_inverse=True)[1] if all(folders) else None
    if not (has_splits and "test" in tops):
        return Source(Dataset(images, labels))
    masks = [tops == "train", tops == "test"]
    return Source(*(Dataset(images[m], None if labels is None else labels[m]) for m in masks))


def _image_paths(folder: Path) -> list[Path]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    images = [
        path
        for path in found
        if path.suffix.lower() in _SUFFIXES
        and not any(part.startswith((".", "__MACOSX")) for part in path.parts)
    ]
    return sorted(images, key=lambda path: path.parts)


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
