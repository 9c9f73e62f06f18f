"""Data sets by name: built-in ones, and those that are downloaded from their publishers."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from mmjax.data.dataset import Dataset
from mmjax.storage.cache import download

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
