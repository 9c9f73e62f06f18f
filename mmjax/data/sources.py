"""Reads a data source: a path, or the name of a data set that is built in or is downloaded."""

import csv
import pickle
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmjax.data import arrays, folders, original_formats
from mmjax.data.dataset import Dataset, Source
from mmjax.data.reading import Reading, checked_reading
from mmjax.data.splits import load_split
from mmjax.data.tfds import read_tfds
from mmjax.errors import UserError, explaining
from mmjax.storage.cache import download

_TFDS = "tfds:"
_TABLES = (".csv", ".tsv", ".txt", ".xlsx", ".xls", ".ods")
_TOY_SIZE = 20_000

# Each data set's base URL, and the SHA-256 of each of its files.
DOWNLOADS: dict[str, tuple[str, dict[str, str]]] = {
    # The original files, from the mirror that tensorflow-datasets also uses.
    "mnist": (
        "https://storage.googleapis.com/cvdf-datasets/mnist",
        {
            "t10k-images-idx3-ubyte.gz": (
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
            ),
            "train-images-idx3-ubyte.gz": (
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
            ),
            "train-labels-idx1-ubyte.gz": (
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
            ),
        },
    ),
    "fashion_mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        {
            "t10k-images-idx3-ubyte.gz": (
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"
            ),
            "t10k-labels-idx1-ubyte.gz": (
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"
            ),
            "train-images-idx3-ubyte.gz": (
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"
            ),
            "train-labels-idx1-ubyte.gz": (
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"
            ),
        },
    ),
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz",
        {
            "cifar-10-binary.tar.gz": (
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
            ),
        },
    ),
}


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
            `header` and `decimal`.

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
    is_table = path.name.lower().endswith(_TABLES)
    if for_tables and not (is_table or reading.columns):
        raise UserError(
            f"data.sheet, data.id_columns and data.label_column are for tables, not {source}."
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


def digits() -> Dataset:
    """The 1,797 8x8 images of the UCI optical digits (Alpaydin and Kaynak), from scikit-learn."""
    from sklearn.datasets import load_digits

    found = load_digits()
    return Dataset(np.rint(found.images[..., None] * 255 / 16).astype(np.uint8), found.target)


def moons() -> Dataset:
    from sklearn.datasets import make_moons

    points, labels = make_moons(_TOY_SIZE, noise=0.06, random_state=0)
    return Dataset((2 * points - [1, 0.5]).astype(np.float32), labels)


def eight_gaussians() -> Dataset:
    labels = np.arange(_TOY_SIZE) % 8
    centres = 2 * np.stack([np.cos(labels * np.pi / 4), np.sin(labels * np.pi / 4)], axis=1)
    return Dataset(np.random.RandomState(0).normal(centres, 0.15).astype(np.float32), labels)


def checkerboard() -> Dataset:
    dark = np.array([(i, j) for i in range(-2, 2) for j in range(-2, 2) if (i + j) % 2 == 0])
    corners = dark[np.arange(_TOY_SIZE) % len(dark)]
    return Dataset(np.random.RandomState(0).uniform(corners, corners + 1).astype(np.float32))


BUILTIN: dict[str, Callable[[], Dataset]] = {
    "digits": digits,
    "moons": moons,
    "eight_gaussians": eight_gaussians,
    "checkerboard": checkerboard,
}


def fetch(name: str) -> Path:
    """Downloads a data set. Returns its file, or its folder if it has several files."""
    address, files = DOWNLOADS[name]
    paths = [download(f"{address}/{file}", sha256, name) for file, sha256 in files.items()]
    return paths[0] if len(paths) == 1 else paths[0].parent
