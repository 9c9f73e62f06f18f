"""Features of a pretrained network, in which a search compares natural images."""

import logging
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from mmjax.errors import UserError
from mmjax.evaluation.examples import FEWEST
from mmjax.evaluation.extraction import batched_extractor
from mmjax.flows.flow import Flow
from mmjax.metrics.scaling import channels_last, is_spatial
from mmjax.pretrained.extractors import dinov2
from mmjax.training.batching import apply_in_batches

type States = Float[np.ndarray, "count *shape"]
type Network = Callable[[States], Float[np.ndarray, "count layers width"]]

_POOLED_BLOCKS = (3, 6, 9)
_SMALLEST_SIDE = 32
# For images of up to 56 pixels, and for larger ones. The first takes a quarter of the time.
_SIDES = (112, 224)
# Between a photograph's red, green and blue. Three channels of a latent or a field seldom reach it.
_LEAST_CORRELATION = 0.5

_log = logging.getLogger(__name__)


def pretrained_network(flow: Flow, data: States, batch_size: int) -> Network | None:
    """Returns the map from states to DINOv2's features, or None if they are no natural images."""

    def images(x: States) -> States:
        return channels_last(apply_in_batches(flow.decode, x, batch_size)).astype(np.float32)

    some = images(data[: 4 * FEWEST])
    if not are_natural_images(some):
        return None
    side = _SIDES[2 * min(some.shape[1:3]) > _SIDES[0]]
    try:
        extract = batched_extractor(dinov2(side=side, pooled_blocks=_POOLED_BLOCKS))
    except UserError as error:
        _log.warning("Images are compared in pixels, since DINOv2 is not at hand: %s", error)
        return None
    black, white = (-1, 1) if flow.pipeline else (some.min(), some.max())

    def features(x: States) -> np.ndarray:
        pixels = np.rint(255 * np.clip((images(x) - black) / (white - black), 0, 1))
        return extract(pixels.astype(np.uint8)).reshape(len(x), 1 + len(_POOLED_BLOCKS), -1)

    return lambda x: apply_in_batches(features, x, batch_size)


def are_natural_images(x: States) -> bool:
    """Whether a batch holds colour images, with channels last, that are large enough to judge."""
    if x.ndim != 4 or x.shape[-1] != 3 or min(x.shape[1:3]) < _SMALLEST_SIDE or not is_spatial(x):
        return False
    with np.errstate(invalid="ignore"):
        return bool(np.corrcoef(x.reshape(-1, 3).T).min() > _LEAST_CORRELATION)
