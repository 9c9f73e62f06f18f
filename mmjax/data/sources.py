"""Reads a data source, given its name or its path."""

import csv
import pickle
import tarfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from mmjax.data import arrays, folders, original_formats
from mmjax.data.dataset import Dataset, Source
from mmjax.data.named import BUILTIN, DOWNLOADS, fetch
from mmjax.data.reading import Reading, checked_reading
from mmjax.data.splits import load_split
from mmjax.data.tfds import read_tfds
from mmjax.errors import UserError, explaining

_TFDS = "tfds:"
_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")


def _read_table(path: Path, reading: Reading) -> Source:
    # Imported here because Arrow takes a third of a second.
    from mmjax.data.tables import read_table

    return read_table(path, reading)


_FILE_READERS = {
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    **dict.fromkeys(_TABLES, _read_table),
    **dict.fromkeys(("ubyte", "ubyte.gz"), original_formats.read_idx_file),
    ".tar.gz": original_formats.read_cifar_archive,
}
_READ_ERRORS = (
    OSError,
    EOFError,
    MemoryError,
    csv.Error,
    ValueError,
    pickle.UnpicklingError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_data(source: str | Path, split: str | None = None, **options: Any) -> Dataset:
    """Loads images, rows or float arrays, with their labels, from a name or a path.

    Args:
        source: A data set's name, `tfds:NAME`, or the path of an image folder, a .npy or .npz file,
            a table, or the original files of MNIST, CIFAR-10 or downsampled ImageNet.
        split: "train", "validation" or "test". By default, all examples in the source's order.
        **options: The `data` settings that say how to read the source: `image_size`, `crop`,
            `max_side`, `images`, `pixel_range`, `channels`, `sheet`, `id_columns`, `label_column`,
            `category_columns`, `header` and `decimal`.

    Returns:
        A `Dataset` of uint8 images [count, height, width, channels] or float32 [count, *shape],
        with labels [count] or None.

    Example:
        >>> images, labels = mmjax.load_data("digits")
        >>> images.shape, labels.shape
        ((1797, 8, 8, 1), (1797,))
    """
    found = read_source(source, **options)
    mapped = split is None and str(source).lower().endswith(".npy")
    return found.train if mapped else load_split(found, split)


def read_source(source: str | Path, **options: Any) -> Source:
    path, reading = Path(source).expanduser(), checked_reading(**options)
    if isinstance(source, str) and source in BUILTIN:
        found = Source(BUILTIN[source]())
    elif isinstance(source, str) and source.startswith(_TFDS):
        with explaining(f"Cannot read {source}"):
            found = read_tfds(source.removeprefix(_TFDS), reading)
    else:
        if source in DOWNLOADS and not path.exists():
            path = fetch(str(source))
        if not str(source):
            raise UserError("There is no data source. Give one with --config.data.source=PATH.")
        if not path.exists():
            raise UserError(
                f"There is no data at {str(source)!r}. Give the path of your files, "
                f"tfds:NAME, or one of: {', '.join([*BUILTIN, *DOWNLOADS])}."
            )
        try:
            found = _read_path(path, reading)
        except _READ_ERRORS as error:
            raise UserError(f"Cannot read {path}: {error}") from None
    for_tables = reading.sheet or reading.id_columns or reading.label_column
    for_tables = for_tables or reading.category_columns
    is_table = path.name.lower().endswith(_TABLES)
    if for_tables and not (is_table or reading.columns):
        raise UserError(
            "data.sheet, data.id_columns, data.label_column and data.category_columns are for "
            f"tables, not {source}."
        )
    if reading.images == "no" and found.train.images:
        raise UserError(
            f"{source} holds images, but floats are expected. Only an array in a .npy or .npz "
            "file can be read as floats, with data.images=no."
        )
    shape = found.train.examples.shape[1:]
    if found.test is not None and found.test.examples.shape[1:] != shape:
        raise UserError(f"The training and test examples of {source} differ in shape.")
    if (side := reading.image_size or reading.crop) and shape[:-1] != (side, side):
        raise UserError(
            f"image_size and crop are for folders and tfds, and {source} has shape {shape}."
        )
    return found


def _read_path(path: Path, reading: Reading) -> Source:
    if path.is_dir():
        return original_formats.read_folder(path) or folders.read_image_folder(path, reading)
    for ending, read in _FILE_READERS.items():
        if path.name.lower().endswith(ending):
            return read(path, reading)
    raise UserError(f"give a folder, or a file that ends in {', '.join(_FILE_READERS)}.")
