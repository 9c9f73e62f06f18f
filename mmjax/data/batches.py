"""Batches as pure functions of a seed and a position, so that resuming needs no saved state."""

from functools import lru_cache

import numpy as np
from jaxtyping import Float32, Int

from mmjax.data.dataset import Subset
from mmjax.data.units import Units


def shuffled(seed: int, size: int, start: int, stop: int) -> Int[np.ndarray, " batch"]:
    """Returns positions `start` to `stop` of an endless stream of permutations of `range(size)`."""
    epochs = range(start // size, (stop - 1) // size + 1)
    parts = [_epoch(seed, size, n)[max(start - n * size, 0) : stop - n * size] for n in epochs]
    return np.concatenate(parts)


def examples_at(
    data: Subset, units: Units, flip: bool, seed: int, start: int, stop: int
) -> Float32[np.ndarray, "batch *shape"]:
    """Returns examples `start` to `stop` of the endless shuffled stream of `data`, normalised.

    With `flip`, an epoch holds each image twice, once mirrored.
    """
    mirrored, rows = _stream(len(data), flip, seed, start, stop)
    x = units.encode(data[rows])
    if flip:
        x[mirrored == 1] = x[mirrored == 1, :, ::-1]
    return x


def rows_at(size: int, flip: bool, seed: int, start: int, stop: int) -> Int[np.ndarray, " batch"]:
    """Returns the indices of the examples that `examples_at` gives, in a data set of `size`."""
    return _stream(size, flip, seed, start, stop)[1]


def _stream(size: int, flip: bool, seed: int, start: int, stop: int) -> tuple[np.ndarray, ...]:
    return np.divmod(shuffled(seed, (1 + flip) * size, start, stop), size)


@lru_cache(maxsize=4)
def _epoch(seed: int, size: int, epoch: int) -> Int[np.ndarray, " size"]:
    return np.random.RandomState([seed, epoch]).permutation(size)
