"""Samples as files: a .npz archive, a .csv table, or a folder of PNG images."""

import csv
import io
import itertools
import json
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

# For each column, the names that its cells index. A column of numbers has none.
type Categories = Sequence[Sequence[str]]

# The array of a .npz that marks its samples as a table's rows, and holds their categories as JSON.
CATEGORIES = "categories"
_UNFINISHED = ".unfinished"
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
_FORMULA = re.compile(r"'*\s*[-=+@\t\r]")


def write_npz(
    path: Path,
    batches: Batches,
    count: int,
    columns: Sequence[str] = (),
    overwrite: bool = True,
    *,
    categories: Categories | None = None,
    labels: np.ndarray | None = None,
) -> None:
    """Streams `count` samples into the array `samples`, beside what describes them."""
    batches = iter(batches)
    first = next(batches)
    header = {"descr": first.dtype.str, "fortran_order": False, "shape": (count, *first.shape[1:])}
    others: dict[str, Any] = {"columns": columns or None, "labels": labels}
    others[CATEGORIES] = None if categories is None else json.dumps(categories)
    with atomic_write(path, overwrite=overwrite) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open("samples.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array_header_1_0(member, header)
            for batch in itertools.chain([first], batches):
                member.write(batch.tobytes())
        for name in (name for name, value in others.items() if value is not None):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, np.array(others[name]))


def read_npz(path: Path) -> Shaped[np.ndarray, "count *shape"]:
    with path.open("rb") as file, np.load(file) as archive:
        return archive["samples"]


def write_csv(
    path: Path,
    batches: Batches,
    count: int,
    columns: Sequence[str] = (),
    overwrite: bool = True,
    *,
    categories: Categories = (),
) -> None:
    """Writes one sample per line, below any `columns`. A float32 gets the digits that it needs."""
    # Imported here because Arrow takes a third of a second.
    import pyarrow as pa
    import pyarrow.csv

    header = io.StringIO()
    # A reader that splits on semicolons or tabs would split an unquoted name that has one.
    quoting: Any = csv.QUOTE_ALL if set(";\t|") & set("".join(columns)) else csv.QUOTE_MINIMAL
    csv.writer(header, quoting=quoting).writerow(map(_quoted, columns))
    texts = {n: pa.array(map(_quoted, names)) for n, names in enumerate(categories) if names}
    options = pyarrow.csv.WriteOptions(include_header=False)
    with atomic_write(path, overwrite=overwrite) as file:
        if columns:
            file.write(f"{header.getvalue().removesuffix(csv.excel.lineterminator)}\n".encode())
        for batch in batches:
            # As in pandas, NaN is an empty cell.
            cells = [pa.array(each, from_pandas=True) for each in batch.reshape(len(batch), -1).T]
            for index, names in texts.items():
                cells[index] = names.take(cells[index].cast(pa.int32()))
            pyarrow.csv.write_csv(pa.table(cells, names=[""] * len(cells)), file, options)


def _quoted(text: str) -> str:
    """An apostrophe makes a spreadsheet show text as it is, and not run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def unquoted(text: str) -> str:
    """Removes the apostrophe that `write_csv` puts before text that looks like a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def write_pngs(folder: Path, batches: Batches, count: int) -> None:
    """Fills a new or empty folder. Existing images are never replaced."""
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
