"""Colour profiles. Images have none, so their numbers must mean what they do in sRGB."""

import io
import itertools
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

_PROBE = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)


def in_srgb(image: Image.Image) -> Image.Image:
    """Converts a colour picture that has another profile, and keeps any transparency."""
    profile = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "P", "CMYK"):
        return image
    mode = "CMYK" if image.mode == "CMYK" else "RGBA" if image.has_transparency_data else "RGB"
    transform = _transform(profile, mode)
    return transform.apply(image.convert(mode)) if transform else image


@lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    target = "RGB" if mode == "CMYK" else mode
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, target)
    except ImageCms.PyCMSError:
        # As in any viewer, a profile that doesn't fit its picture counts as none.
        return None
    # sRGB has many profiles, which differ by rounding. Their pictures keep their exact values.
    moved = transform.apply(Image.fromarray(_PROBE).convert(mode)).convert("RGB")
    is_srgb = mode != "CMYK" and np.abs(np.asarray(moved, int) - _PROBE).max() <= 3
    return None if is_srgb else transform
