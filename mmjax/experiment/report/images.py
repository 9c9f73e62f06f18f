"""Grids of images, and of what a correction changed in them."""

import numpy as np
from einops import rearrange
from jaxtyping import UInt8


def mosaic(
    images: UInt8[np.ndarray, "count height width channels"], columns: int = 8
) -> UInt8[np.ndarray, "tall wide channels"]:
    padding = [(0, -len(images) % columns), (0, 1), (0, 1), (0, 0)]
    tiles = np.pad(images, padding, constant_values=48)
    return rearrange(tiles, "(row column) h w c -> (row h) (column w) c", column=columns)[:-1, :-1]


def differences(
    before: UInt8[np.ndarray, "*shape"], after: UInt8[np.ndarray, "*shape"]
) -> tuple[UInt8[np.ndarray, "*shape"], int]:
    """Returns `after - before` around mid-grey, and the factor that it is amplified by."""
    change = after.astype(int) - before
    gain = max(1, int(127 / max(np.quantile(np.abs(change), 0.995), 1)))
    return np.clip(128 + gain * change, 0, 255).astype(np.uint8), gain
