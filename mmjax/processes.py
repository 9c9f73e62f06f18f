"""Several processes that run one program. All take the same steps, and only the leader writes.

Each function here must be called by every process, in the same order. JAX is imported on first
use, so that the command line starts without it.
"""

import pickle
from collections.abc import Callable
from typing import Any, TypeVar

from mmjax.errors import UserError

Value = TypeVar("Value")


def join(coordinator: str | None = None, count: int | None = None, own: int | None = None) -> None:
    """Starts JAX's runtime. With no arguments, it finds a Slurm, Open MPI or Cloud TPU cluster."""
    import jax

    if len({value is None for value in (coordinator, count, own)}) > 1:
        raise UserError("Give --coordinator, --processes and --process-id together.")
    # It would swallow the SIGTERM on which training saves.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            own,
            cluster_detection_method="deactivate" if coordinator else None,
            # The service has no password, so it listens only where it was told to.
            coordinator_bind_address=coordinator,
        )
    except ValueError as error:
        raise UserError(
            f"Cannot join the other processes ({error}) Start them with a script in launch/, "
            "or give --coordinator, --processes and --process-id."
        ) from error


def several() -> bool:
    import jax

    return jax.process_count() > 1


def leads() -> bool:
    import jax

    return jax.process_index() == 0


def by_leader(action: Callable[[], Value]) -> Value:
    """Waits for all, has the leader do `action`, and gives its result or its error to all.

    So no process sees the files change between deciding on a piece of work and finishing it.
    """
    if not several():
        return action()
    from jax.experimental.multihost_utils import sync_global_devices

    sync_global_devices("by_leader")
    result, error = None, None
    try:
        result = action() if leads() else None
    except (UserError, OSError) as failure:
        error = failure
    shared, error = _broadcast((result, error))
    if error:
        raise error
    return shared


def from_all(arrays: Any) -> Any:
    """Joins the processes' arrays along their first axis, in NumPy."""
    import jax
    from jax.experimental.multihost_utils import process_allgather

    arrays = jax.device_get(arrays)
    return process_allgather(arrays, tiled=True) if several() else arrays


def _broadcast(value: Any) -> Any:
    import numpy as np
    from jax.experimental.multihost_utils import broadcast_one_to_all

    content = pickle.dumps(value)
    # A power of two, so that few sizes are compiled.
    words = 2 ** int(broadcast_one_to_all(np.int32(max(len(content) // 4, 255).bit_length())))
    padded = np.frombuffer(content.ljust(4 * words), np.uint32)
    return pickle.loads(broadcast_one_to_all(padded).tobytes())
