"""Reading data, and checkpoints."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

import jax
import numpy as np
import pyarrow.csv
import torch
from PIL import Image, ImageOps
from timing import Row, timed

import mmjax
from mmjax.storage.checkpoints import open_checkpoints


def rows(scratch: Path) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for number, side, suffix in [(5_000, 32, "png"), (100, 1_500, "jpg")]:
        (folder := scratch / suffix / "class").mkdir(parents=True)
        for n in range(number):
            image = Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8))
            image.resize((side, side)).save(folder / f"{n}.{suffix}")

        def resized(path: Path) -> np.ndarray:
            image = Image.open(path).convert("RGB")
            return np.asarray(ImageOps.fit(image, (32, 32), Image.Resampling.LANCZOS))

        ours, theirs = timed(
            lambda root=folder.parent: mmjax.load_data(root, image_size=32),
            lambda folder=folder: np.stack(list(map(resized, sorted(folder.iterdir())))),
            repeats=1,
        )
        yield Row(f"{number:,} {suffix} files of side {side:,}", ours, "A bare Pillow loop", theirs)

    np.savetxt(table := scratch / "x.csv", random.normal(size=(200_000, 20)), "%.6g", ",")
    ours, theirs = timed(lambda: mmjax.load_data(table), lambda: pyarrow.csv.read_csv(table))
    yield Row("A table of 200,000 x 20", ours, "Arrow's bare reader", theirs)

    arrays = {str(n): random.standard_normal(250_000, np.float32) for n in range(300)}
    state, steps = {"weights": jax.device_put(arrays)}, count(1)
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    with open_checkpoints(scratch / "checkpoints") as checkpoints:
        ours, theirs = timed(
            lambda: checkpoints.save(next(steps), state),
            lambda: torch.save(tensors, scratch / "state.pt"),
            repeats=1,
            warm=False,
        )
    yield Row("Training's wait for a checkpoint of 300 MB", ours, "torch.save", theirs)
