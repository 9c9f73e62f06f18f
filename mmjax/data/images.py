"""Converts Pillow images of any mode, bit depth, colour profile and size to uint8 RGB arrays."""

import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageCms, ImageOps
from tqdm.auto import tqdm

from mmjax.data.dataset import in_batches
from mmjax.data.pixels import as_uint8
from mmjax.data.reading import Reading
from mmjax.errors import UserError

type RGB = UInt8[np.ndarray, "height width 3"]
_ALL_16_BITS = (0, 65_535)

_TEST_COLOURS = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)


def as_rgb(name: object, image: Image.Image, reading: Reading) -> RGB:
    """Returns `image` in sRGB, cropped and resized as `reading` says. `name` is for messages."""
    if image.mode.startswith(("I", "F")):
        image = _as_8_bit(name, np.asarray(image), reading.pixel_range)
    elif is_high_depth(image) and tuple(reading.pixel_range) not in ((), _ALL_16_BITS):
        raise UserError(f"only the top 8 bits of {name} can be read. Save it as 8-bit colour.")
    image = _in_srgb(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image, size = image.convert("RGB"), reading.image_size
    # An image that already has the final size is not cropped again.
    if (side := reading.crop) and image.size != (size or side,) * 2:
        if side > min(image.size):
            raise UserError(f"{name} is {image.width}x{image.height}, too small to crop to {side}.")
        left, top = ((length - side) // 2 for length in image.size)
        image = image.crop((left, top, left + side, top + side))
    if size:
        image = ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS)
    return np.asarray(image)


def is_high_depth(image: Image.Image) -> bool:
    """Whether an image has more than 8 bits a channel."""
    return image.mode.startswith(("I", "F")) or image.info.get("bits", 8) > 8


def value_range(image: Image.Image) -> tuple[int, int]:
    """Returns the minimum and the maximum of a 16-bit image."""
    is_grey = image.mode.startswith("I")
    # Pillow reads only the top 8 bits of a colour image.
    values = np.asarray(image) if is_grey else np.asarray(image.convert("RGB")) * np.uint16(257)
    return int(values.min()), int(values.max())


def check_depth(ranges: Sequence[tuple[int, int]]) -> None:
    """Refuses 16-bit images whose `ranges` are too narrow to survive scaling to 8 bits."""
    low, high = int(np.min(ranges)), int(np.max(ranges))
    # 14 bits or fewer leave 64 grey levels, and a band of 12 bits leaves 16.
    if high <= 64 * 257 or 0 < high - low <= 16 * 257:
        raise UserError(
            f"its 16-bit images run only from {low} to {high}, and would be nearly black or "
            "flat. For grey ones, set data.pixel_range to the values of black and white, such as "
            "0,4095. Save colour ones with 8 bits, or keep them so dark with 0,65535."
        )


def _as_8_bit(name: object, grey: np.ndarray, pixel_range: Sequence[float]) -> Image.Image:
    """Scales a grey image to 8 bits. Pillow's own conversion would clip it to white."""
    if not np.isfinite(grey).all():
        raise UserError(f"{name} has NaN or infinite pixels. Fill them in.")
    if not pixel_range and (grey.dtype.kind == "f" or grey.min() < 0 or grey.max() > 65_535):
        raise UserError(
            f"{name} has {grey.dtype} pixels from {grey.min():g} to {grey.max():g}. "
            "Set data.pixel_range to the values of black and white."
        )
    return Image.fromarray(as_uint8(grey, pixel_range or _ALL_16_BITS))


def of_one_size(named: Iterable[tuple[object, RGB]], count: int) -> Iterator[RGB]:
    """Yields the images of (name, image) pairs, and refuses an image of another size."""
    first = None
    for name, image in tqdm(named, "Reading images", count, delay=2, disable=None, leave=False):
        size = "{1}x{0}".format(*image.shape)
        first = first or (name, size)
        if size != first[1]:
            raise UserError(
                f"{first[0]} is {first[1]} but {name} is {size}. Set data.image_size (image_size= "
                "in load_data, --image-size in compare) to crop and resize them all."
            )
        yield image


def drop_colour_if_grey(images: UInt8[np.ndarray, "count height width 3"]) -> np.ndarray:
    """Returns one channel if every image is grey, however the files were saved."""
    batches = in_batches(images)
    return images[..., :1] if all((batch == batch[..., :1]).all() for batch in batches) else images


def _in_srgb(image: Image.Image) -> Image.Image:
    """Converts a colour image from its embedded profile to sRGB, and keeps any transparency."""
    profile = image.info.get("icc_profile")
    if not profile or image.mode not in ("RGB", "RGBA", "P", "CMYK"):
        return image
    mode = "CMYK" if image.mode == "CMYK" else "RGBA" if image.has_transparency_data else "RGB"
    transform = _srgb_transform(profile, mode)
    return transform.apply(image.convert(mode)) if transform else image


@lru_cache(maxsize=16)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    target = "RGB" if mode == "CMYK" else mode
    try:
        srgb = ImageCms.createProfile("sRGB")
        transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, mode, target)
    except ImageCms.PyCMSError:
        # Image viewers also ignore a profile that doesn't fit its image.
        return None
    # The many sRGB profiles differ by rounding. Images with any of them keep their exact values.
    converted = transform.apply(Image.fromarray(_TEST_COLOURS).convert(mode)).convert("RGB")
    is_srgb = mode != "CMYK" and np.abs(np.asarray(converted, int) - _TEST_COLOURS).max() <= 3
    return None if is_srgb else transform
