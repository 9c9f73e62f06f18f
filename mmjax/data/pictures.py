"""From pictures of any mode and size to images of one shape."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from mmjax.data.dataset import Dataset, Subset
from mmjax.data.pixels import as_uint8
from mmjax.data.profiles import in_srgb
from mmjax.data.reading import Reading
from mmjax.errors import UserError

RGB: TypeAlias = UInt8[np.ndarray, "height width 3"]
_ALL_16_BITS = (0, 65_535)


def as_rgb(name: object, image: Image.Image, reading: Reading) -> RGB:
    if image.mode.startswith(("I", "F")):
        image = _as_8_bit(name, np.asarray(image), reading.pixel_range)
    elif is_deep(image) and tuple(reading.pixel_range) not in ((), _ALL_16_BITS):
        raise UserError(f"only the top 8 bits of {name} can be read. Save it as 8-bit colour.")
    image = in_srgb(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image, size = image.convert("RGB"), reading.image_size
    # A picture that has the final size is taken to be framed already.
    if (side := reading.crop) and image.size != (size or side,) * 2:
        if side > min(image.size):
            raise UserError(f"{name} is {image.width}x{image.height}, too small to crop to {side}.")
        left, top = ((length - side) // 2 for length in image.size)
        image = image.crop((left, top, left + side, top + side))
    if size:
        image = ImageOps.fit(image, (size, size), Image.Resampling.LANCZOS)
    return np.asarray(image)


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or image.info.get("bits", 8) > 8


def deep_range(image: Image.Image) -> tuple[int, int]:
    """Returns the least and the greatest value of a 16-bit picture."""
    is_grey = image.mode.startswith("I")
    # Of colour, Pillow reads the top 8 bits.
    values = np.asarray(image) if is_grey else np.asarray(image.convert("RGB")) * np.uint16(257)
    return int(values.min()), int(values.max())


def check_depth(ranges: Sequence[tuple[int, int]]) -> None:
    """Refuses 16-bit pictures of these `ranges` if scaling all 16 bits to 8 would ruin them."""
    low, high = int(np.min(ranges)), int(np.max(ranges))
    # 14 bits or fewer leave 64 grey levels, and a band of 12 bits leaves 16.
    if high <= 64 * 257 or 0 < high - low <= 16 * 257:
        raise UserError(
            f"its 16-bit pictures run only from {low} to {high}, and would be nearly black or "
            "flat. For grey ones, set data.pixel_range to the values of black and white, such as "
            "0,4095. Save colour ones with 8 bits, or keep them so dark with 0,65535."
        )


def _as_8_bit(name: object, grey: np.ndarray, pixel_range: Sequence[float]) -> Image.Image:
    """Pillow would clip deep values to white rather than scale them."""
    if not np.isfinite(grey).all():
        raise UserError(f"{name} has NaN or infinite pixels. Fill them in.")
    if not pixel_range and (grey.dtype.kind == "f" or grey.min() < 0 or grey.max() > 65_535):
        raise UserError(
            f"{name} has {grey.dtype} pixels from {grey.min():g} to {grey.max():g}. "
            "Set data.pixel_range to the values of black and white."
        )
    return Image.fromarray(as_uint8(grey, pixel_range or _ALL_16_BITS))


def of_one_size(named: Iterable[tuple[object, RGB]], count: int) -> Iterator[RGB]:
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


def grey_if_all_are(images: UInt8[np.ndarray, "count height width 3"]) -> np.ndarray:
    """Grey pictures give one channel, whichever way they were saved."""
    batches = Subset.whole(Dataset(images)).batches()
    return images[..., :1] if all((batch == batch[..., :1]).all() for batch in batches) else images
