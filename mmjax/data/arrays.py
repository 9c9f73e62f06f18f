"""NumPy's .npy and .npz files, and the rules that turn an array into examples."""

import json
import logging
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float, Real

from mmjax.data.classes import category_indices, check_spellings
from mmjax.data.dataset import Dataset, Examples, Source, in_batches
from mmjax.data.mapped import IN_MEMORY_BYTES, check_expansion, joined
from mmjax.data.pixels import CHANNELS, NotImagesError, as_uint8, channels_last, infer_pixel_range
from mmjax.data.reading import Reading, images_like
from mmjax.errors import UserError, look_up
from mmjax.storage.samples import CATEGORIES

_EXAMPLE_KEYS = ("samples", "images", "examples", "x_train", "x", "data")
_LABEL_KEYS = ("labels", "y_train", "y")
# The smallest number that float32 rounds to infinity.
_OVERFLOW = 2.0**128 - 2.0**103
_DEFAULT_READING = Reading()

# float32 holds every integer up to this one.
_LARGEST_EXACT = 2**24
# The largest rounding error that is harmless, as a fraction of a column's range.
_HARMLESS = 1e-3
# A column whose range is below this fraction of its values is a constant with float64 rounding.
_FLOAT64_NOISE = 1e-13
_MAX_EXAMINED, _MAX_NAMED = 1_000, 10

_log = logging.getLogger(__name__)


def read_npy(path: Path, reading: Reading) -> Source:
    return Source(as_dataset(np.load(path, mmap_mode="r"), None, reading))


def read_npz(path: Path, reading: Reading) -> Source:
    with zipfile.ZipFile(path) as archive:
        stored = [name.removesuffix(".npy") for name in archive.namelist()]
    saved_as = {key.lower(): key for key in stored}
    labels = next((key for key in _LABEL_KEYS if key in saved_as), None)
    # np.savez(path, images, labels) uses these names, as in OpenAI's sample batches.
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

    def read(examples: str, labels: str | None, reading: Reading) -> Dataset:
        classes = np.array(read_member(path, saved_as[labels])) if labels in saved_as else None
        array = read_member(path, saved_as[examples])
        # Images that `generate` wrote are read as saved, whatever the data's settings.
        generated = examples == "samples" and array.dtype == np.uint8 and array.ndim == 4
        as_saved = generated and array.shape[3] in CHANNELS
        reading = Reading(channels="last") if as_saved else reading
        return as_dataset(array, classes, reading, allow_empty=CATEGORIES in saved_as)

    train = read(keys[0], labels, reading)
    like_train = reading._replace(images=images_like(train.images, train.examples.shape[1:]))
    source = Source(train, read("x_test", "y_test", like_train) if "x_test" in saved_as else None)
    if keys != ["samples"]:
        return source
    if "columns" in saved_as:
        source = source._replace(columns=tuple(read_member(path, saved_as["columns"]).tolist()))
    if CATEGORIES in saved_as:
        categories = json.loads(read_member(path, saved_as[CATEGORIES]).item())
        source = source._replace(categories=categories)
    return _like_other_source(source, reading)


def _like_other_source(source: Source, reading: Reading) -> Source:
    """Gives generated rows the order of columns and of categories that `reading` has."""
    names, wanted, categories = source.columns, tuple(reading.columns), source.categories
    rows = source.train.examples
    if names and any(wanted) and wanted != names:
        index_of = {name: index for index, name in enumerate(names)}
        indices = [look_up(index_of, name, "column") for name in wanted]
        rows, names = _converted(rows, lambda batch: batch[:, indices]), wanted
        categories = [categories[index] for index in indices if categories]
    if reading.categories and len(categories) == len(reading.categories):
        rows, categories = np.array(rows), list(categories)
        for index in (index for index, own in enumerate(categories) if own):
            own, filled = categories[index], ~np.isnan(rows[:, index])
            new, categories[index] = category_indices(own, reading.categories[index])
            rows[filled, index] = new[rows[filled, index].astype(int)]
    train = source.train._replace(examples=rows)
    return source._replace(train=train, columns=names, categories=categories)


def read_member(path: Path, key: str) -> np.ndarray:
    """Reads one array of a .npz file. A large array is unpacked to disk and memory-mapped."""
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
    reading: Reading = _DEFAULT_READING,
    names: Sequence[str] = (),
    allow_empty: bool = False,
) -> Dataset:
    """Reads an array as uint8 images, or else as float32 in its own shape.

    `names` are the names of the columns, for error messages. With `allow_empty`, NaN is an empty
    cell of a table.
    """
    if array.dtype.kind not in "biuf" or array.ndim == 0 or array.size == 0:
        raise UserError(
            f"it holds an array of {array.dtype} with shape {array.shape}. Save numbers of "
            "shape [count, ...], such as [count, features] or [count, height, width, channels]."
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
    if array.ndim > 2 and reading.images != "no":
        try:
            return Dataset(_images(array, reading), labels)
        except NotImagesError:
            # Integers, or a setting that is for images, suggest that images were meant.
            if array.dtype.kind != "f" or reading.images or reading.pixel_range or reading.channels:
                raise
    array = array[:, None] if array.ndim == 1 else array
    return Dataset(_floats(array, names, allow_empty), labels)


def _floats(array: np.ndarray, names: Sequence[str], allow_empty: bool) -> Examples:
    filled = np.where(np.isnan(array), 0, array) if allow_empty else array
    if np.abs(_finite_range(filled)).max() >= _OVERFLOW:
        raise UserError("it holds values too large for float32. Change their units.")
    if array.dtype == np.float32:
        return array
    _check_rounding(array.reshape(len(array), -1), names)
    return _converted(array, lambda batch: batch.astype(np.float32))


def _images(array: np.ndarray, reading: Reading) -> Examples:
    pixels, pixel_range = channels_last(array, reading.channels), reading.pixel_range
    if pixels.dtype == np.uint8 and not _applies_to_uint8(pixel_range, pixels):
        return pixels
    low, high = _finite_range(pixels)
    if not pixel_range:
        pixel_range = infer_pixel_range(pixels, low, high, array.ndim == 4)
    return _converted(pixels, lambda batch: as_uint8(batch, pixel_range))


def _applies_to_uint8(pixel_range: Sequence[float], pixels: np.ndarray) -> bool:
    """Whether `pixel_range` applies to uint8 pixels. It may be meant for another file's floats."""
    if not pixel_range or min(pixel_range) < 0 or max(pixel_range) > 255:
        return False
    return max(pixel_range) > 1 or _finite_range(pixels)[1] <= 1


def _converted(array: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    return joined(map(convert, in_batches(array)))


def _finite_range(array: np.ndarray) -> tuple[float, float]:
    low, high, done = np.inf, -np.inf, 0
    for batch in in_batches(array):
        if not (finite := np.isfinite(batch)).all():
            row = done + np.argwhere(~finite)[0, 0]
            raise UserError(f"example {row} holds NaN or infinite values. Remove or fill them.")
        low, high = min(low, float(batch.min())), max(high, float(batch.max()))
        done += len(batch)
    return low, high


def _check_rounding(rows: Real[np.ndarray, "count features"], names: Sequence[str]) -> None:
    """Refuses a column so far from 0 that rounding to float32 would merge its values.

    `names` are the names of the columns, for messages.
    """
    low, high = np.full(rows.shape[1], np.inf), np.full(rows.shape[1], -np.inf)
    for batch in in_batches(rows):
        low, high = np.fmin(low, np.fmin.reduce(batch)), np.fmax(high, np.fmax.reduce(batch))
    size, span = np.maximum(-low, high), high - low
    narrow = (span > _FLOAT64_NOISE * size) & (size / _LARGEST_EXACT > _HARMLESS * span)
    notes = []
    for column in np.flatnonzero(narrow | (size > _LARGEST_EXACT)).tolist():
        values = rows[:, column].astype(float)
        values = values[~np.isnan(values)]
        if not len(changed := _changed_by_float32(values)):
            continue
        errors = np.abs(changed - changed.astype(np.float32))
        worst = changed[errors.argmax()]
        name = names[column] if names else f"column {column + 1}"
        note = f"{name} has {worst:.16g}, which float32 rounds to {np.float32(worst):.16g}."
        # Dates, times and codes: integers that share their leading digits.
        whole = size[column] < 2**63 and not any(values % 1)
        like_dates = whole and span[column] < size[column] / 2
        if like_dates or (narrow[column] and errors.max() > _HARMLESS * span[column]):
            raise UserError(
                f"{note} Subtract a starting value from the column. "
                "In a table, data.id_columns leaves it out."
            )
        notes += [note] if errors.max() >= 1 else []
    if notes:
        _log.warning("Numbers keep about seven digits: %s", " ".join(notes[:_MAX_NAMED]))


def _changed_by_float32(values: Float[np.ndarray, " count"]) -> Float[np.ndarray, " changed"]:
    """Returns some of the values that are neither a float32 nor the printed form of a float32."""
    values = values[values != values.astype(np.float32)][:_MAX_EXAMINED]
    rounded = values.astype(np.float32)
    shortest, nine_digits = rounded.astype(str), np.char.mod("%.9g", rounded)
    return values[(values != shortest.astype(float)) & (values != nine_digits.astype(float))]
