"""Data that needs no download: handwritten digits and 2-D toys."""

from collections.abc import Callable

import numpy as np

from mmjax.data.dataset import Dataset

_TOY_SIZE = 20_000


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
