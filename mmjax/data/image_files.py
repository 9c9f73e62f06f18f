"""Reads one image file, and applies its orientation tag."""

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

_PHOTO_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".heic", ".heif", ".hif", ".avif")
_RASTER_SUFFIXES = (".tif", ".tiff", ".png", ".webp", ".gif", ".bmp", ".jp2")
_NETPBM_SUFFIXES = (".pbm", ".pgm", ".pnm", ".ppm")
SUFFIXES = _PHOTO_SUFFIXES + _RASTER_SUFFIXES + _NETPBM_SUFFIXES
# Pillow picks a format by content, and would pass an EPS file with any suffix to Ghostscript.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF", "HEIF")
_ANIMATED = ("GIF", "PNG", "WEBP", "AVIF")
_SIDEWAYS = (5, 6, 7, 8)

register_heif_opener()
# Pillow warns at half the size that it refuses, and phone photos reach that size.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def read_image(path: Path) -> Image.Image:
    with _opened(path) as image:
        # Pillow's mode hides the bit depth of colour, and loading discards the tiles that show it.
        has_16_bits = any(map(_has_16_bits, image.tile))
        upright, size = ImageOps.exif_transpose(image), image.size
        upright.info["bits"] = 16 if has_16_bits else 8
        # A phone's JPEG may hold extra images, such as a depth map, which are not frames.
        animated = image.format in _ANIMATED and getattr(image, "is_animated", False)
        upright.info["animated"] = animated
        if not isinstance(image, TiffImageFile):
            return upright
        tags = image.tag_v2
        upright.info["bits"] = np.max(tags.get(ExifTags.Base.BitsPerSample, 1))
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0 and image.mode.startswith("I;"):
            # Zero means white here. Pillow inverts such images only up to 8 bits.
            upright = Image.fromarray(~np.asarray(upright).astype(np.uint16))
        if image.is_animated:
            image.seek(1)
            if image.size == size:
                raise UserError(f"{path} has several pages. Save each as a file of its own.")
        return upright


def _has_16_bits(tile: tuple[Any, ...]) -> bool:
    decoder, *_, layout = tile
    return (decoder == "zip" and layout.endswith(";16B")) or (decoder == "ppm" and layout[1] > 255)


def upright_size(path: Path) -> tuple[int, int]:
    with _opened(path) as image:
        # Pillow has already applied the orientation to a TIFF's size.
        tag = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation)
        return image.size[::-1] if tag in _SIDEWAYS else image.size


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except UserError:
        raise
    except Image.DecompressionBombError as error:
        raise UserError(f"{path} is too large. {error} Shrink it.") from None
    except (OSError, EOFError, SyntaxError, ValueError) as error:
        raise UserError(
            f"{path} is damaged, or in an unsupported format ({error}). Move it out of the folder."
        ) from None
