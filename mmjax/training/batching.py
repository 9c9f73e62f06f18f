"""Processes more samples than fit on the devices, batch by batch."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, PyTree

from mmjax.data.dataset import Examples
from mmjax.data.units import Units
from mmjax.devices import padded_rows, round_up_to_devices, split_over
from mmjax.errors import UserError
from mmjax.fields import Batch
from mmjax.processes import from_all
from mmjax.training.progress import progress_bar


class DivergenceError(UserError):
    """A solve reached NaN or infinite values."""


def map_batches(
    function: Callable[..., PyTree], *arrays: PyTree, batch_size: int
) -> Iterator[PyTree[np.ndarray]]:
    """Applies `function` to equal batches of the arrays' rows, each sharded over all devices.

    Every process gets all results. The last batch is padded, so that only one shape is compiled.
    """
    arrays, size = jax.tree.map(np.asarray, arrays), round_up_to_devices(batch_size)
    count, per_process = len(jax.tree.leaves(arrays)[0]), size // jax.process_count()
    for start in range(0, count, size):
        first = start + jax.process_index() * per_process
        rows = padded_rows(arrays, first, first + per_process)
        result = from_all(function(*jax.device_put(rows, split_over(jax.local_devices()))))
        yield jax.tree.map(finite, jax.tree.map(itemgetter(slice(count - start)), result))


def apply_in_batches(function: Callable[[Any], Any], x: Any, batch_size: int) -> np.ndarray:
    """Applies a user's function, which may not be a JAX one, to NumPy batches of the rows."""
    x = np.asarray(x)
    return np.concatenate([function(x[n : n + batch_size]) for n in range(0, len(x), batch_size)])


def finite(values: np.ndarray) -> np.ndarray:
    """Returns `values`, or raises `DivergenceError` if any value is NaN or infinite."""
    if not np.isfinite(values).all():
        raise DivergenceError(
            "A solve reached NaN or infinite values. Use more steps or smaller corrections, "
            "or train the flow with a lower learning rate."
        )
    return values


def equal_batch_size(count: int, limit: int) -> int:
    """Returns the batch size within `limit` that covers `count` rows with the least padding."""
    return -(-count // -(-count // limit))


def sample_batches(
    draw: Callable[[jax.Array], Batch], count: int, batch_size: int
) -> Iterator[Float[np.ndarray, "batch *shape"]]:
    """Yields `count` samples batch by batch. `draw` maps sample indices to samples."""
    return map_batches(draw, np.arange(count), batch_size=equal_batch_size(count, batch_size))


def draw_examples(
    draw: Callable[[jax.Array], Batch], units: Units, count: int, batch_size: int, name: str
) -> Iterator[Examples]:
    """Like `sample_batches`, but in the data's own units and with a progress bar."""
    with progress_bar(name, "samples", count) as bar:
        for batch in sample_batches(draw, count, batch_size):
            bar.update(len(batch))
            yield units.decode(batch)
