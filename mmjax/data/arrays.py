"""NumPy's .npy and .npz files, and the rules that make any array into examples."""

from pathlib import Path

import numpy as np

from mmjax.data.dataset import Dataset, Examples, Source, Subset
from mmjax.errors import UserError

_CHANNELS = (1, 3)
_EXAMPLE_KEYS = ("samples", "images", "examples", "x_train", "x", "data")
_LABEL_KEYS = ("labels", "y_train", "y")


def read_npy(path: Path) -> Source:
    # Mapped, so that uint8 images and float32 rows are never in memory at once.
    return Source(as_dataset(np.load(path, mmap_mode="r")))


def read_npz(path: Path) -> Source:
    with np.load(path) as archive:
        saved_as = {key.lower(): key for key in archive}
        labels = next((key for key in _LABEL_KEYS if key in saved_as), None)
        keys = [key for key in saved_as if key != labels]
        keys = [key for key in keys if key in _EXAMPLE_KEYS] or keys
        if len(keys) != 1:
            raise UserError(
                f"it holds the arrays {list(saved_as)}, and it is not clear which has the "
                "examples. Save them, and only them, under the key 'examples'."
            )

        def read(examples: str, labels: str | None) -> Dataset:
            classes = archive[saved_as[labels]] if labels in saved_as else None
            return as_dataset(archive[saved_as[examples]], classes)

        train = read(keys[0], labels)
        return Source(train, read("x_test", "y_test") if "x_test" in saved_as else None)


def as_dataset(array: np.ndarray, labels: np.ndarray | None = None) -> Dataset:
    """Reads arrays of 1 or 2 axes as rows, and those of 3 or 4 axes as images."""
    if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 4 or array.size == 0:
        raise UserError(
            f"it holds an array of {array.dtype} with shape {array.shape}. Save numbers of "
            "shape [count, features] or [count, height, width, channels]."
        )
    if labels is not None:
        if len(np.atleast_1d(labels)) != len(array):
            raise UserError(f"it has {len(array)} examples, but labels of shape {labels.shape}.")
        if labels.dtype.kind == "f" and np.any(labels % 1):
            raise UserError(
                "its labels are not classes. If they are data, stack them with the rest."
            )
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if array.ndim <= 2:
        rows = array.reshape(len(array), -1).astype(np.float32, copy=False)
        _finite_range(rows)
        return Dataset(rows, labels)
    return Dataset(_as_uint8(_channels_last(array)), labels)


def _channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        return images[..., None]
    if images.shape[3] in _CHANNELS:
        return images
    if images.shape[1] in _CHANNELS:
        return images.transpose(0, 2, 3, 1)
    raise UserError(f"images need 1 or 3 channels, first or last, but the shape is {images.shape}.")


def _as_uint8(images: np.ndarray) -> Examples:
    if images.dtype == np.uint8:
        return images
    low, high = _finite_range(images)
    for black, white in [(0, 1), (-1, 1), (0, 255)]:
        # Half a grey level of slack forgives the rounding of whatever scaled them.
        slack = (white - black) / 510
        # Pixels that only reach 16 are far likelier on another scale than nearly black.
        if black - slack < low and high < white + slack and (white < 255 or high > 16):
            scaled = (images.astype(np.float32) - black) * (255 / (white - black))
            return np.rint(scaled).astype(np.uint8)
    raise UserError(
        f"its pixels run from {low:g} to {high:g}, which is not clearly [0, 1], [-1, 1] or "
        "[0, 255]. Save the images as uint8."
    )


def _finite_range(array: np.ndarray) -> tuple[float, float]:
    ranges = np.array([(b.min(), b.max()) for b in Subset.whole(Dataset(array)).batches()], float)
    if not np.isfinite(ranges).all():
        raise UserError("it holds NaN or infinite values. Remove or fill them.")
    return ranges.min(), ranges.max()
