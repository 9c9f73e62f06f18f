"""NumPy's .npy and .npz files, and the rules that make any array into examples."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mmjax.data.dataset import Dataset, Examples, Source, Subset
from mmjax.data.mapped import IN_MEMORY_BYTES, check_expansion, joined
from mmjax.data.reading import Reading
from mmjax.errors import UserError, look_up

_CHANNELS = (1, 3)
_EXAMPLE_KEYS = ("samples", "images", "examples", "x_train", "x", "data")
_LABEL_KEYS = ("labels", "y_train", "y")
# The least number that float32 rounds to infinity.
_OVERFLOW = 2.0**128 - 2.0**103
_AS_IT_SEEMS = Reading()


def read_npy(path: Path, reading: Reading) -> Source:
    return Source(as_dataset(np.load(path, mmap_mode="r"), None, reading))


def read_npz(path: Path, reading: Reading) -> Source:
    with zipfile.ZipFile(path) as archive:
        saved_as = {
            key.lower(): key for key in (n.removesuffix(".npy") for n in archive.namelist())
        }
    labels = next((key for key in _LABEL_KEYS if key in saved_as), None)
    keys = [key for key in saved_as if key != labels]
    keys = [key for key in keys if key in _EXAMPLE_KEYS] or keys
    if len(keys) != 1:
        raise UserError(
            f"it holds the arrays {list(saved_as)}, and it is not clear which has the "
            "examples. Save them, and only them, under the key 'examples'."
        )

    def read(examples: str, labels: str | None) -> Dataset:
        classes = np.array(read_member(path, saved_as[labels])) if labels in saved_as else None
        array = read_member(path, saved_as[examples])
        # Images that `generate` wrote need none of the settings that their data did.
        generated = examples == "samples" and array.dtype == np.uint8 and array.ndim == 4
        as_saved = generated and array.shape[3] in _CHANNELS
        return as_dataset(array, classes, Reading(channels="last") if as_saved else reading)

    source = Source(
        read(keys[0], labels), read("x_test", "y_test") if "x_test" in saved_as else None
    )
    if keys != ["samples"] or "columns" not in saved_as:
        return source
    names, wanted = read_member(path, saved_as["columns"]).tolist(), list(reading.columns)
    if not any(wanted) or wanted == names:
        return source._replace(columns=tuple(names))
    places = [look_up({name: n for n, name in enumerate(names)}, name, "column") for name in wanted]
    rows = _converted(source.train.examples, lambda batch: batch[:, places])
    return Source(source.train._replace(examples=rows), columns=tuple(wanted))


def read_member(path: Path, key: str) -> np.ndarray:
    """Returns one array of a .npz file. A large one is unpacked to a temporary file, and mapped."""
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            raise UserError(f"{path.name} holds no array called {key}.")
        check_expansion(path, size := archive.getinfo(f"{key}.npy").file_size)
        with archive.open(f"{key}.npy") as member:
            if size <= IN_MEMORY_BYTES:
                return np.lib.format.read_array(member)
            with tempfile.NamedTemporaryFile() as unpacked:
                shutil.copyfileobj(member, unpacked)
                unpacked.flush()
                return np.load(unpacked.name, mmap_mode="r")


def as_dataset(
    array: np.ndarray, labels: np.ndarray | None = None, reading: Reading = _AS_IT_SEEMS
) -> Dataset:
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
    if array.ndim > 2:
        return Dataset(_images(_channels_last(array, reading.channels), reading), labels)
    rows = array.reshape(len(array), -1)
    if np.abs(_finite_range(rows)).max() >= _OVERFLOW:
        raise UserError("it holds values too large for float32. Change their units.")
    if rows.dtype != np.float32:
        rows = _converted(rows, lambda batch: batch.astype(np.float32))
    return Dataset(rows, labels)


def as_uint8(pixels: np.ndarray, pixel_range: Sequence[float]) -> Examples:
    black, white = pixel_range
    scaled = (pixels.astype(np.float32) - black) * (255 / (white - black))
    return np.rint(scaled).clip(0, 255).astype(np.uint8)


def _channels_last(images: np.ndarray, channels: str) -> np.ndarray:
    if images.ndim == 3:
        if channels != "none" and (channels or images.shape[2] == 3):
            raise UserError(
                f"its shape, {images.shape}, has no channel axis, or is one colour image. Save "
                "images as [count, height, width, 3], or for grey ones set data.channels=none."
            )
        return images[..., None]
    layouts = {"last": images, "first": images.transpose(0, 2, 3, 1)}
    fitting = [n for n in layouts if layouts[n].shape[3] in _CHANNELS and channels in ("", n)]
    if not fitting:
        raise UserError(
            f"images need 1 or 3 channels, {channels or 'first or last'}, but the shape is "
            f"{images.shape}. Drop any alpha channel, or save them as pictures in a folder."
        )
    if len(fitting) > 1:
        raise UserError(
            f"in the shape {images.shape}, the channels could be first or last. "
            "Set data.channels to one of those."
        )
    return layouts[fitting[0]]


def _images(pixels: np.ndarray, reading: Reading) -> Examples:
    pixel_range = reading.pixel_range
    if pixels.dtype == np.uint8 and not _is_for_bytes(pixel_range, pixels):
        return pixels
    low, high = _finite_range(pixels)
    if not pixel_range:
        pixel_range = (-1, 1) if _are_bright(pixels, low, high) else _usual_range(low, high)
    return _converted(pixels, lambda batch: as_uint8(batch, pixel_range))


def _is_for_bytes(pixel_range: Sequence[float], pixels: np.ndarray) -> bool:
    """One range may come with several files, of which only some are not 8-bit."""
    if not pixel_range or min(pixel_range) < 0 or max(pixel_range) > 255:
        return False
    return max(pixel_range) > 1 or _finite_range(pixels)[1] <= 1


def _are_bright(pixels: np.ndarray, low: float, high: float) -> bool:
    """Grey levels in [-1, 1] are odd multiples of 1/255, which shows even if none is dark."""
    batches = Subset.whole(Dataset(pixels)).batches
    # A few levels may be so by chance, as 0.2 and 1 are.
    if low < -0.5 or high > 1 or len(np.unique(next(batches()))) < 8:
        return False
    return all(np.all(np.abs(255 * batch.astype(np.float32) % 2 - 1) < 0.2) for batch in batches())


def _usual_range(low: float, high: float) -> tuple[int, int]:
    for black, white in [(0, 1), (-1, 1), (0, 255)]:
        # Half a grey level of slack forgives the rounding of whatever scaled them.
        slack = (white - black) / 510
        if not (black - slack < low and high < white + slack):
            continue
        # Pixels that stay far from black or white are likelier on another scale.
        if (black == 0 or low < -0.25) and (white < 255 or high > 16):
            return black, white
    raise UserError(
        f"its pixels run from {low:g} to {high:g}, which is not clearly [0, 1], [-1, 1] or "
        "[0, 255]. Set data.pixel_range to the values of black and white, such as -1,1."
    )


def _converted(array: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return joined(map(convert, Subset.whole(Dataset(array)).batches()))


def _finite_range(array: np.ndarray) -> tuple[float, float]:
    low, high, done = np.inf, -np.inf, 0
    for batch in Subset.whole(Dataset(array)).batches():
        if not (finite := np.isfinite(batch)).all():
            row = done + np.argwhere(~finite)[0, 0]
            raise UserError(f"example {row} holds NaN or infinite values. Remove or fill them.")
        low, high = min(low, float(batch.min())), max(high, float(batch.max()))
        done += len(batch)
    return low, high
