"""Data parallelism: batches are sharded over devices, and weights are replicated.

Work that combines examples, such as a gradient or a quantile, uses the devices of all processes.
Other work is divided among the processes, and each does its part on its own devices.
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
    """Returns the sharding that splits the batch axis over `devices`."""
    return NamedSharding(_mesh(tuple(devices)), PartitionSpec("batch"))


def on_each(devices: Sequence[jax.Device]) -> NamedSharding:
    """Returns the sharding that replicates an array on `devices`."""
    return NamedSharding(_mesh(tuple(devices)), PartitionSpec())


def round_up_to_devices(count: int) -> int:
    """Rounds `count` up to a multiple of the number of devices in all processes."""
    return count + -count % jax.device_count()


def padded_rows(arrays: PyTree, start: int, stop: int) -> PyTree[np.ndarray]:
    """Returns rows `start` to `stop` of each array, padded with copies of the last row."""
    arrays = jax.tree.map(np.asarray, arrays)
    count = len(jax.tree.leaves(arrays)[0])
    rows = slice(start, stop) if stop <= count else np.arange(start, stop).clip(max=count - 1)
    return jax.tree.map(itemgetter(rows), arrays)


def spread(arrays: PyTree[np.ndarray]) -> PyTree[Array]:
    """Shards arrays that every process holds over all devices. A process takes only its rows."""
    sharding = split_over(jax.devices())
    return jax.tree.map(
        lambda rows: jax.make_array_from_callback(rows.shape, sharding, rows.__getitem__), arrays
    )


def collect(array: Array) -> np.ndarray:
    """Gathers a sharded array on every host. It is the inverse of `spread`."""
    if not array.is_fully_addressable:
        array = jax.device_put(array, on_each(jax.devices()))
    return np.asarray(array)


def on_own_devices(weights: PyTree) -> PyTree:
    """Replicates the arrays of a pytree on the devices of this process."""

    def place(array: Array | np.ndarray) -> Array:
        shared = isinstance(array, jax.Array) and not array.is_fully_addressable
        whole = array.addressable_data(0) if shared else array  # type: ignore[union-attr]
        return jax.device_put(whole, on_each(jax.local_devices()))

    return jax.tree.map(lambda leaf: place(leaf) if eqx.is_array(leaf) else leaf, weights)


@cache
def _mesh(devices: tuple[jax.Device, ...]) -> Mesh:
    # The mesh axis is automatic, so losses and networks need no sharding annotations.
    return Mesh(np.array(devices), ("batch",))
