"""One mesh over every device: batches are split along it, and weights are on each."""

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def split_over_devices() -> NamedSharding:
    return _sharding(PartitionSpec("batch"))


def on_every_device() -> NamedSharding:
    return _sharding(PartitionSpec())


def _sharding(spec: PartitionSpec) -> NamedSharding:
    # Automatic axes, so that losses and networks need no sharding annotations.
    return NamedSharding(jax.make_mesh((jax.device_count(),), ("batch",), (AxisType.Auto,)), spec)
