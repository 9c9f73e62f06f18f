"""Multi-process runs. All processes take the same steps, and only the leader (process 0) writes.

Every process must call each function here, in the same order. JAX is imported on first use, so that
the command line starts without it.
"""

import pickle
from collections.abc import Callable
from typing import Any

from mmjax.errors import UserError


def join(coordinator: str | None = None, count: int | None = None, own: int | None = None) -> None:
    """Starts JAX's runtime. With no arguments, it finds a Slurm, Open MPI or Cloud TPU cluster."""
    import jax

    if len({value is None for value in (coordinator, count, own)}) > 1:
        raise UserError("Give --coordinator, --processes and --process-id together.")
    # The service would swallow the SIGTERM on which training saves a checkpoint.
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
    """Whether there is more than one process."""
    import jax

    return jax.process_count() > 1


def leads() -> bool:
    """Whether this process is the leader."""
    import jax

    return jax.process_index() == 0


def wait_for_all() -> None:
    """A barrier."""
    if several():
        from jax.experimental.multihost_utils import sync_global_devices

        sync_global_devices("mmjax")


def by_leader[Value](action: Callable[[], Value]) -> Value:
    """Runs `action` on the leader after a barrier, and broadcasts its result or its error.

    The barrier keeps files from changing while another process is still deciding what work is left.
    """
    if not several():
        return action()
    wait_for_all()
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
    """Concatenates the arrays of all processes along their first axis, as NumPy arrays."""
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
