"""One picture file, opened the right way up."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from mmjax.errors import UserError

_OF_CAMERAS = (".jpg", ".jpeg", ".jpe", ".jfif", ".heic", ".heif", ".hif", ".avif", ".tif", ".tiff")
SUFFIXES = (*_OF_CAMERAS, ".png", ".webp", ".gif", ".bmp", ".jp2", ".pbm", ".pgm", ".pnm", ".ppm")
# Pillow goes by content, and would hand an EPS file under any name to Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_SIDEWAYS = (5, 6, 7, 8)

register_heif_opener()
# It warns at half the size that it refuses, which phones' photos reach.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_picture(path: Path) -> Image.Image:
    with opened(path) as picture:
        # Pillow's mode hides the depth of colour, and loading forgets how the file stores it.
        deep = any(map(_has_16_bits, picture.tile))
        upright, size = ImageOps.exif_transpose(picture), picture.size
        upright.info["bits"] = 16 if deep else 8
        # A phone's JPEG may hold further pictures, such as a depth map, which are not frames.
        moving = picture.format in _ANIMATED and getattr(picture, "is_animated", False)
        upright.info["animated"] = moving
        if not isinstance(picture, TiffImageFile):
            return upright
        tags = picture.tag_v2
        upright.info["bits"] = np.max(tags.get(ExifTags.Base.BitsPerSample, 1))
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 and picture.mode.startswith("I;"):
            # Zero is white, which Pillow heeds only up to 8 bits.
            upright = Image.fromarray(~np.asarray(upright).astype(np.uint16))
        if picture.is_animated:
            picture.seek(1)
            if picture.size == size:
                raise UserError(f"{path} has several pages. Save each as a file of its own.")
        return upright


def _has_16_bits(tile: tuple[Any, ...]) -> bool:
    decoder, *_, layout = tile
    return (decoder == "zip" and layout.endswith(";16B")) or (decoder == "ppm" and layout[1] > 255)


def upright_size(path: Path) -> tuple[int, int]:
    with opened(path) as picture:
        # Pillow turns a TIFF's size itself.
        tag = picture.format != "TIFF" and picture.getexif().get(ExifTags.Base.Orientation)
        return picture.size[::-1] if tag in _SIDEWAYS else picture.size


@contextmanager
def opened(path: Path) -> Iterator[ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            yield picture
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large. {error} Shrink it.") from None
    except (OSError, EOFError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or of a rare kind ({error}). Move it out of the folder."
        ) from None
