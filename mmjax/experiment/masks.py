"""Inpainting masks: named by the part that is filled in, or given as a picture."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float

from mmjax.data.picture_files import read_picture
from mmjax.data.pictures import as_rgb
from mmjax.data.reading import Reading
from mmjax.errors import UserError, explaining

Place = Float[np.ndarray, "height width"]

# Whether a pixel is known, from how far down and across it is.
MASKS: dict[str, Callable[[Place, Place], Bool[np.ndarray, "height width"]]] = {
    "bottom": lambda down, across: down < 0.5,
    "right": lambda down, across: across < 0.5,
    "centre": lambda down, across: np.maximum(abs(down - 0.5), abs(across - 0.5)) > 0.25,
}


def known_pixels(mask: str, height: int, width: int) -> Bool[np.ndarray, "height width"]:
    if mask in MASKS:
        down, across = np.indices((height, width)) + 0.5
        return MASKS[mask](down / height, across / width)
    with explaining(f"swf.mask must be one of {', '.join(MASKS)}, or a picture, but {mask} fails"):
        if not (path := Path(mask).expanduser()).is_file():
            raise UserError("there is no such file.")
        grey = as_rgb(path, read_picture(path), Reading()).mean(axis=-1)
        known = grey > grey.max() / 2
        if known.shape != (height, width) or known.all() or not known.any():
            raise UserError(f"it must be {width}x{height}, white where known and black elsewhere.")
    return known
