"""Calling PyTorch from a compiled JAX program, on that program's own buffers."""

import logging
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NoReturn

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from mmjax.errors import UserError

# JAX's devices call from a thread each, and a module is not made for that.
ONE_AT_A_TIME = threading.RLock()

_log = logging.getLogger(__name__)


def call_torch(
    function: Callable[..., torch.Tensor], shape: tuple[int, ...], shared: PyTree, batched: PyTree
) -> Array:
    """Returns `function(shared, batched)`, a batch of `shape`, in the dtype of batched's first.

    The function gets tensors that it must neither change nor keep. It has no gradient.
    """
    _check_backend()

    @jax.custom_jvp
    def call(shared: PyTree, batched: PyTree) -> Array:
        x = jax.tree.leaves(batched)[0]
        result = jax.ShapeDtypeStruct((len(x), *shape), x.dtype)
        callback = buffer_callback(partial(_fill, function), result, vmap_method="sequential")
        return callback(shared, batched)

    call.defjvp(_refuse_gradient)
    x = jax.tree.leaves(batched)[0]
    mesh = jax.typeof(x).sharding.mesh
    if mesh.size <= 1 or not mesh.are_all_axes_auto or len(x) % mesh.size:
        return call(shared, batched)
    # Otherwise each device would gather the whole batch, and have the model compute all of it.
    rows = PartitionSpec(mesh.axis_names)
    given = PartitionSpec(), rows
    on_each = jax.shard_map(call, mesh=mesh, in_specs=given, out_specs=rows, check_vma=False)
    return on_each(shared, batched)


def _fill(function: Callable[..., torch.Tensor], context: Any, out: Any, *arguments: Any) -> None:
    with ONE_AT_A_TIME, torch.inference_mode():
        result, tensors = jax.tree.map(torch.from_dlpack, (out, arguments))
        # The two libraries queue their work on separate streams, so each waits for the other.
        if result.is_cuda:
            torch.cuda.ExternalStream(context.stream, result.device).synchronize()
        result.copy_(function(*tensors))
        if result.is_cuda:
            torch.cuda.current_stream(result.device).synchronize()


def _refuse_gradient(primals: Any, tangents: Any) -> NoReturn:
    raise UserError(
        "This needs a gradient through the model, and JAX can't take one through PyTorch. "
        "Sampling, the marginals, invert and improve need none. For a likelihood or jax.grad, "
        "use a model that is written in JAX."
    )


@cache
def _check_backend() -> None:
    backend = jax.default_backend()
    if backend == "cpu":
        return
    if backend != "gpu" or not torch.cuda.is_available():
        raise UserError(
            f"JAX runs on a {backend.upper()} whose memory this PyTorch can't read. "
            "Set JAX_PLATFORMS=cpu: the model then still runs on its own device."
        )
    memory = jax.local_devices()[0].memory_stats() or {}
    if memory.get("pool_bytes", 0) > 0.9 * memory.get("bytes_limit", float("inf")):
        _log.warning(
            "JAX has already reserved most of the GPU's memory. To leave it to the model, make "
            "the flow before any JAX array or key, or set XLA_PYTHON_CLIENT_PREALLOCATE=false."
        )
