"""Samples as files: a .npz archive, a .csv table, or a folder of PNG images."""

import itertools
import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from mmjax.storage.files import atomic_write

Batches = Iterable[Shaped[np.ndarray, "batch *shape"]]


def write_npz(path: Path, batches: Batches, count: int) -> None:
    """Streams `count` samples into the array `samples`."""
    batches = iter(batches)
    first = next(batches)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    with (
        atomic_write(path) as file,
        zipfile.ZipFile(file, "w") as archive,
        archive.open("samples.npy", "w", force_zip64=True) as member,
    ):
        np.lib.format.write_array_header_1_0(member, header)
        for batch in itertools.chain([first], batches):
            member.write(batch.tobytes())


def read_npz(path: Path) -> Shaped[np.ndarray, "count *shape"]:
    with path.open("rb") as file, np.load(file) as archive:
        return archive["samples"]


def write_csv(path: Path, batches: Batches, count: int) -> None:
    """Writes one sample a line, with no header. Nine digits keep a float32 exactly."""
    with atomic_write(path) as file:
        for batch in batches:
            np.savetxt(file, batch.reshape(len(batch), -1), fmt="%.9g", delimiter=",")


def write_pngs(folder: Path, batches: Batches, count: int) -> None:
    for index, image in enumerate(itertools.chain.from_iterable(batches)):
        with atomic_write(folder / f"{index:0{len(str(count - 1))}}.png") as file:
            to_picture(image).save(file, "PNG")


def to_picture(image: Shaped[np.ndarray, "height width channels"]) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
