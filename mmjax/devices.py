"""Batches are split over devices, and weights are on each.

Work whose examples meet, as in a gradient or a quantile, uses the devices of all processes. Any
other is dealt out, and each process solves its share on its own devices.
"""

from collections.abc import Sequence
from functools import cache
from operator import itemgetter

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PyTree


def split_over(devices: Sequence[jax.Device]) -> NamedSharding:
    return NamedSharding(_mesh(tuple(devices)), PartitionSpec("batch"))


def on_each(devices: Sequence[jax.Device]) -> NamedSharding:
    return NamedSharding(_mesh(tuple(devices)), PartitionSpec())


def round_up_to_devices(count: int) -> int:
    """Rounds up to a count that the devices of all processes share evenly."""
    return count + -count % jax.device_count()


def padded_rows(arrays: PyTree, start: int, stop: int) -> PyTree[np.ndarray]:
    """Returns those rows of each array. Beyond the end, the last row is repeated."""
    arrays = jax.tree.map(np.asarray, arrays)
    count = len(jax.tree.leaves(arrays)[0])
    rows = slice(start, stop) if stop <= count else np.arange(start, stop).clip(max=count - 1)
    return jax.tree.map(itemgetter(rows), arrays)


def spread(arrays: PyTree[np.ndarray]) -> PyTree[Array]:
    """Splits arrays that every process holds over all devices. Each takes only its own rows."""
    sharding = split_over(jax.devices())
    return jax.tree.map(
        lambda rows: jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__), arrays
    )


def collect(array: Array) -> np.ndarray:
    """The inverse of `spread`."""
    if not array.is_fully_addressable:
        array = jax.device_put(array, on_each(jax.devices()))
    return np.asarray(array)


def on_own_devices(weights: PyTree) -> PyTree:
    """Puts the arrays of any pytree on each device of this process."""

    def place(array: Array | np.ndarray) -> Array:
        shared = isinstance(array, jax.Array) and not array.is_fully_addressable
        whole = array.addressable_data(0) if shared else array  # type: ignore[union-attr]
        return jax.device_put(whole, on_each(jax.local_devices()))

    return jax.tree.map(lambda leaf: place(leaf) if eqx.is_array(leaf) else leaf, weights)


@cache
def _mesh(devices: tuple[jax.Device, ...]) -> Mesh:
    # Its axis is automatic, so losses and networks need no sharding annotations.
    return Mesh(np.array(devices), ("batch",))
