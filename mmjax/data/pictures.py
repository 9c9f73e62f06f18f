"""From pictures of any mode and size to one array of images."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageOps
from tqdm.auto import tqdm

from mmjax.errors import UserError


class Framing(NamedTuple):
    """Takes the central square of side `crop`, or the largest, and resizes it to `size`."""

    size: int | None = None
    crop: int | None = None


_AS_THEY_ARE = Framing()


def stack_pictures(
    named: Iterable[tuple[object, Image.Image]], count: int, framing: Framing = _AS_THEY_ARE
) -> UInt8[np.ndarray, "count height width channels"]:
    names: list[object] = []
    images: list[np.ndarray] = []
    for name, picture in tqdm(named, "Reading images", count, delay=2, disable=None, leave=False):
        names.append(name)
        images.append(_as_rgb(name, picture, framing))
        if images[-1].shape[:2] != images[0].shape[:2]:
            first, this = ("{1}x{0}".format(*image.shape) for image in (images[0], images[-1]))
            raise UserError(
                f"{names[0]} is {first} but {name} is {this}. Set data.image_size (image_size= "
                "in load_data, --image-size in compare) to crop and resize them all."
            )
    # Grey pictures give one channel, whichever way they were saved.
    if all((image == image[..., :1]).all() for image in images):
        images = [image[..., :1] for image in images]
    return np.stack(images)


def _as_rgb(
    name: object, image: Image.Image, framing: Framing
) -> UInt8[np.ndarray, "height width 3"]:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit grey to white rather than scale it.
        image = Image.fromarray(np.rint(np.asarray(image) / 257).clip(0, 255).astype(np.uint8))
    elif image.mode == "F":
        raise UserError(
            f"{name} has floating-point pixels of unknown range. Save it as 8 or 16 bit."
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    # A picture that has the final size is taken to be framed already.
    if (side := framing.crop) and image.size != (framing.size or side,) * 2:
        if side > min(image.size):
            raise UserError(f"{name} is {image.width}x{image.height}, too small to crop to {side}.")
        left, top = ((length - side) // 2 for length in image.size)
        image = image.crop((left, top, left + side, top + side))
    if framing.size:
        image = ImageOps.fit(image, (framing.size, framing.size), Image.Resampling.LANCZOS)
    return np.asarray(image)
