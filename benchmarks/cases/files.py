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
from torchvision.datasets import ImageFolder

import mmjax
from mmjax.storage.checkpoints import open_checkpoints


def rows(scratch: Path) -> Iterator[Row]:
    random = np.random.default_rng(0)
    for number, side, suffix in [(5_000, 32, "png"), (100, 1_500, "jpg")]:
        (folder := scratch / suffix / "class").mkdir(parents=True)
        for n in range(number):
            picture = Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8))
            picture.resize((side, side)).save(folder / f"{n}.{suffix}")

        def resized(picture: Image.Image) -> np.ndarray:
            return np.asarray(ImageOps.fit(picture, (32, 32), Image.Resampling.LANCZOS))

        ours, theirs = timed(
            lambda root=folder.parent: mmjax.load_data(root, image_size=32),
            lambda root=folder.parent: np.stack([x for x, _ in ImageFolder(root, resized)]),
            repeats=1,
        )
        yield Row(f"{number:,} {suffix} files of side {side:,}", ours, "torchvision", theirs)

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
        )
    yield Row("A checkpoint of 300 MB", ours, "torch.save, which doesn't sync", theirs)
