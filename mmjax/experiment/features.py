"""The spaces that samples are judged in, by name."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float

from mmjax.data.dataset import Examples, Subset
from mmjax.data.units import Units
from mmjax.errors import UserError, explaining, look_up
from mmjax.evaluation.extraction import batched_extractor
from mmjax.metrics.distances import MAX_KEPT
from mmjax.pretrained.extractors import FID_SHA256, Extractor, dinov2, inception
from mmjax.storage.paths import cache_folder
from mmjax.training.feature_classifier import feature_classifier

type Rows = Float[np.ndarray, "batch features"]

PIXELS = "pixels"
# Each takes the path or name of its weights, which may be empty, and the training data.
NETWORKS: dict[str, Callable[[str, Subset], Extractor]] = {
    "inception": lambda weights, data: inception(weights),
    "dinov2": lambda weights, data: dinov2(weights),
    "classifier": lambda weights, data: feature_classifier(data),
}
FEATURES = (PIXELS, *NETWORKS)
_FID_COUNT = 50_000
_MOST_PIXELS = 2**29


@dataclass(frozen=True)
class Features:
    """Turns batches of examples into rows. Figures compare only under one `protocol`."""

    protocol: dict[str, Any]
    extract: Callable[[Iterable[Examples]], Iterator[Rows]]

    def is_fid(self, *counts: int) -> bool:
        """Whether the Fréchet distance between sets of these sizes is the standard FID."""
        return self.protocol.get("weights") == FID_SHA256 and min(counts) >= _FID_COUNT


def pixel_features(units: Units) -> Features:
    def rows(batch: Examples) -> Rows:
        x, conditions = units.encode(batch).reshape(len(batch), -1), units.conditions(batch)
        return x if conditions is None else np.hstack([x, conditions])

    return Features({"features": PIXELS}, partial(map, rows))


def check_size(name: str, shape: tuple[int, ...], count: int) -> None:
    """Refuses more pixels than the metrics can hold, for `count` examples on the larger side."""
    size = math.prod(shape)
    if name == PIXELS and min(count, max(3 * size, MAX_KEPT)) * size > _MOST_PIXELS:
        raise UserError(
            f"{count:,} examples of {size:,} numbers are too many to compare as pixels. "
            "Use dinov2 features, smaller images or fewer examples."
        )


def load_features(name: str, weights: str, train: Subset, units: Units) -> Features:
    """Downloads, converts or trains whatever the features called `name` need."""
    look_up(dict.fromkeys(FEATURES), name, "features")
    with explaining(f"Cannot use {name} features{f' from {weights}' if weights else ''}"):
        if weights and name in (PIXELS, "classifier"):
            raise UserError("weights are for inception and dinov2.")
        if name == PIXELS:
            return pixel_features(units)
        if not units.images:
            raise UserError(f"they are for images, and the data is floats of shape {units.shape}.")
        # Statistics go there after training, which is too late to learn that they can't.
        cache_folder().mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_folder()).close()
        extractor = NETWORKS[name](weights, train)
    extract = partial(map, batched_extractor(extractor))
    return Features({"features": name} | extractor.protocol, extract)
