"""From a name or a path to data."""

import pickle
import tarfile
import zipfile
import zlib
from pathlib import Path

from mmjax.data import arrays, cifar, folders, idx
from mmjax.data.builtin import BUILTIN
from mmjax.data.dataset import Dataset, Source, concatenate
from mmjax.data.downloads import DOWNLOADS, fetch
from mmjax.data.pictures import Framing
from mmjax.data.splits import split_source
from mmjax.data.tfds import read_tfds
from mmjax.errors import UserError, explaining, look_up

_TFDS = "tfds:"
_FILE_READERS = {
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    "ubyte": idx.read_idx_file,
    "ubyte.gz": idx.read_idx_file,
    ".tar.gz": cifar.read_cifar_archive,
}
_DAMAGED = (
    OSError,
    EOFError,
    ValueError,
    pickle.UnpicklingError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


def load_data(
    source: str | Path,
    split: str | None = None,
    *,
    image_size: int | None = None,
    crop: int | None = None,
) -> Dataset:
    """Loads uint8 NHWC images or float32 rows, with their labels if there are any.

    Args:
        source: A data set's name, `tfds:NAME`, or the path of an image folder, a .npy or .npz
            file, idx files, or CIFAR-10's original files.
        split: "train", "validation" or "test". By default, everything in the source's order.
        image_size: Crops and resizes the images of a folder or of tfds to a square of this side.
        crop: The side of the central square that is taken first, if not the largest.
    """
    found = read_source(source, image_size, crop)
    if split is not None:
        return look_up(split_source(found)._asdict(), split, "split").load()
    return found.train if found.test is None else concatenate([found.train, found.test])


def read_source(
    source: str | Path, image_size: int | None = None, crop: int | None = None
) -> Source:
    path, framing = Path(source).expanduser(), Framing(image_size, crop)
    if isinstance(source, str) and source in BUILTIN:
        found = Source(BUILTIN[source]())
    elif isinstance(source, str) and source.startswith(_TFDS):
        with explaining(f"Cannot read {source}"):
            found = read_tfds(source.removeprefix(_TFDS), framing)
    else:
        if source in DOWNLOADS and not path.exists():
            path = fetch(str(source))
        if not str(source) or not path.exists():
            raise UserError(
                f"There is no data at {str(source)!r}. Give the path of your files, "
                f"tfds:NAME, or one of: {', '.join([*BUILTIN, *DOWNLOADS])}."
            )
        try:
            found = _read_path(path, framing)
        except _DAMAGED as error:
            raise UserError(f"Cannot read {path}: {error}") from None
    shape = found.train.examples.shape[1:]
    if found.test is not None and found.test.examples.shape[1:] != shape:
        raise UserError(f"The training and test examples of {source} differ in shape.")
    if (side := image_size or crop) and shape[:-1] != (side, side):
        raise UserError(
            f"image_size and crop are for folders and tfds, and {source} has shape {shape}."
        )
    return found


def _read_path(path: Path, framing: Framing) -> Source:
    if path.is_dir():
        if idx.image_files(path):
            return idx.read_idx_folder(path)
        if cifar.batch_files(path):
            return cifar.read_cifar_folder(path)
        return folders.read_image_folder(path, framing)
    for ending, read in _FILE_READERS.items():
        if path.name.lower().endswith(ending):
            return read(path)
    raise UserError(f"give a folder, or a file whose name ends in {', '.join(_FILE_READERS)}.")
