"""NumPy's .npy and .npz files, and the rules that make any array into examples."""

import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mmjax.data.classes import check_spellings
from mmjax.data.dataset import Dataset, Examples, Source, Subset
from mmjax.data.mapped import IN_MEMORY_BYTES, check_expansion, joined
from mmjax.data.pixels import CHANNELS, as_uint8, black_and_white, channels_last
from mmjax.data.reading import Reading
from mmjax.data.rounding import check_rounding
from mmjax.errors import UserError, look_up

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
    # np.savez(path, images, labels) names its arrays so, as in OpenAI's sample batches.
    if set(saved_as) == {"arr_0", "arr_1"}:
        second = read_member(path, saved_as["arr_1"])
        labels = "arr_1" if second.ndim == 1 and second.dtype.kind in "biuU" else None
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
        as_saved = generated and array.shape[3] in CHANNELS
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
    array: np.ndarray,
    labels: np.ndarray | None = None,
    reading: Reading = _AS_IT_SEEMS,
    names: Sequence[str] = (),
) -> Dataset:
    """Reads arrays of 1 or 2 axes as rows, and those of 3 or 4 axes as images.

    `names` are what messages call the columns of rows.
    """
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
        if labels.dtype.kind == "U":
            check_spellings(np.unique(labels).tolist())
    if array.ndim > 2:
        return Dataset(_images(array, reading), labels)
    rows = array.reshape(len(array), -1)
    if np.abs(_finite_range(rows)).max() >= _OVERFLOW:
        raise UserError("it holds values too large for float32. Change their units.")
    if rows.dtype != np.float32:
        check_rounding(rows, names)
        rows = _converted(rows, lambda batch: batch.astype(np.float32))
    return Dataset(rows, labels)


def _images(array: np.ndarray, reading: Reading) -> Examples:
    pixels, pixel_range = channels_last(array, reading.channels), reading.pixel_range
    if pixels.dtype == np.uint8 and not _is_for_bytes(pixel_range, pixels):
        return pixels
    low, high = _finite_range(pixels)
    if not pixel_range:
        pixel_range = black_and_white(pixels, low, high, array.ndim == 4)
    return _converted(pixels, lambda batch: as_uint8(batch, pixel_range))


def _is_for_bytes(pixel_range: Sequence[float], pixels: np.ndarray) -> bool:
    """One range may come with several files, of which only some are not 8-bit."""
    if not pixel_range or min(pixel_range) < 0 or max(pixel_range) > 255:
        return False
    return max(pixel_range) > 1 or _finite_range(pixels)[1] <= 1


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
