"""Runs a feature network on any number of images, over all devices."""

from collections.abc import Callable

import jax
import numpy as np
from jax.tree_util import Partial

from mmjax.devices import on_own_devices
from mmjax.pretrained.extractors import Extractor, Images
from mmjax.training.batching import equal_batch_size, map_batches

_IMAGES_A_DEVICE = {"cpu": 4}


def batched_extractor(extractor: Extractor) -> Callable[[Images], np.ndarray]:
    """Returns the map from any number of images to their features."""
    network = Partial(_apply, on_own_devices(extractor.network))
    limit = _IMAGES_A_DEVICE.get(jax.default_backend(), 64) * jax.device_count()

    def extract(images: Images) -> np.ndarray:
        size = equal_batch_size(len(images), limit)
        # Prepared in parts, because a resized image may be 800 times as large.
        parts = (extractor.prepare(images[n : n + size]) for n in range(0, len(images), size))
        return np.concatenate([next(map_batches(network, part, batch_size=size)) for part in parts])

    return extract


@jax.jit
def _apply(network: Partial, images: jax.Array) -> jax.Array:
    # Accelerators would otherwise round enough to move the figures.
    with jax.default_matmul_precision("highest"):
        return network(images)
