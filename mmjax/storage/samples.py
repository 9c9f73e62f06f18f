"""Samples as files: a .npz archive, a .csv table, or a folder of PNG images."""

import csv
import io
import itertools
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Shaped
from PIL import Image

from mmjax.errors import UserError, explaining
from mmjax.processes import by_leader, leads
from mmjax.storage.files import atomic_write

Batches = Iterable[Shaped[np.ndarray, "batch *shape"]]

_UNFINISHED = ".unfinished"
_FORMULA = re.compile(r"'*\s*[-=+@\t\r]")


def write_npz(
    path: Path, batches: Batches, count: int, columns: Sequence[str] = (), overwrite: bool = True
) -> None:
    """Streams `count` samples into the array `samples`, beside the names of any `columns`."""
    batches = iter(batches)
    first = next(batches)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    with atomic_write(path, overwrite=overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("samples.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for batch in itertools.chain([first], batches):
                member.write(batch.tobytes())
        if columns:
            with archive.open("columns.npy", "w") as member:
                np.lib.format.write_array(member, np.array(columns))


def read_npz(path: Path) -> Shaped[np.ndarray, "count *shape"]:
    with path.open("rb") as file, np.load(file) as archive:
        return archive["samples"]


def write_csv(
    path: Path, batches: Batches, count: int, columns: Sequence[str] = (), overwrite: bool = True
) -> None:
    """Writes one sample per line, below any `columns`. Nine digits keep a float32 exactly."""
    header = io.StringIO()
    # A reader that splits on semicolons or tabs would split an unquoted name that has one.
    quoting: Any = csv.QUOTE_ALL if set(";\t|") & set("".join(columns)) else csv.QUOTE_MINIMAL
    # An apostrophe makes a spreadsheet show a name as text, and not run it as a formula.
    csv.writer(header, quoting=quoting).writerow(
        "'" * bool(_FORMULA.match(name)) + name for name in columns
    )
    with atomic_write(path, overwrite=overwrite) as file:
        if columns:
            file.write(f"{header.getvalue().removesuffix(csv.excel.lineterminator)}\n".encode())
        for batch in batches:
            np.savetxt(file, batch.reshape(len(batch), -1), fmt="%.9g", delimiter=",")


def unquoted_name(name: str) -> str:
    """Removes the apostrophe that `write_csv` puts before a name that looks like a formula."""
    return name[1:] if name.startswith("'") and _FORMULA.match(name) else name


def write_pngs(
    folder: Path, batches: Batches, count: int, columns: Sequence[str] = (), overwrite: bool = True
) -> None:
    """Fills a new or empty folder. Existing images are never replaced, even with `overwrite`."""
    with _sole_writer(folder):
        for index, image in enumerate(itertools.chain.from_iterable(batches)):
            with atomic_write(folder / f"{index:0{len(str(count - 1))}}.png") as file:
                to_image(image).save(file, "PNG")


@contextmanager
def _sole_writer(folder: Path) -> Iterator[None]:
    """Marks an empty folder as being filled, with a file that only one process can create."""
    marker = folder / _UNFINISHED
    with explaining(f"Cannot fill the folder {folder}"), atomic_write(marker, overwrite=False):
        pass
    try:
        # Another writer's temporary file for the marker may exist for a moment.
        if by_leader(lambda: any(_UNFINISHED not in path.name for path in folder.iterdir())):
            raise UserError(f"The folder {folder} is not empty. Give a new one.")
        yield
    finally:
        if leads():
            marker.unlink(missing_ok=True)


def to_image(image: Shaped[np.ndarray, "height width channels"]) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)
