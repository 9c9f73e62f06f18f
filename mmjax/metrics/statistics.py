"""The statistics of a set of features, in bounded memory, and the distances between two sets."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mmjax.metrics.distances import (
    Gaussian,
    fit_gaussian,
    frechet_distance,
    kernel_distance,
    random_directions,
    sliced_wasserstein,
    sorted_projections,
)
from mmjax.metrics.neighbours import precision_and_recall

MAX_KEPT = 10_000


class Statistics(NamedTuple):
    """The Gaussian fitted to all rows, and a fixed random subset of the rows in random order."""

    gaussian: Gaussian
    kept: Float[np.ndarray, "kept features"]


def summarise(batches: Iterable[Float[np.ndarray, "batch features"]], count: int) -> Statistics:
    """Returns the statistics of `count` rows, in one pass."""
    positions = np.random.RandomState(2).permutation(count)
    kept = np.empty(0)

    def keeping() -> Iterator[Float[np.ndarray, "batch features"]]:
        nonlocal kept
        start = 0
        for batch in batches:
            if not start:
                kept = np.empty((min(count, MAX_KEPT), batch.shape[1]), batch.dtype)
            where = positions[start : start + len(batch)]
            kept[where[where < MAX_KEPT]] = batch[where < MAX_KEPT]
            start += len(batch)
            yield batch

    gaussian = fit_gaussian(keeping())
    return Statistics(gaussian, kept)


def distances(samples: Statistics, reference: Statistics) -> dict[str, float]:
    x, y = samples.kept, reference.kept
    fewer, directions = min(len(x), len(y)), random_directions(x.shape[1])
    # A ball's radius depends on the set's size, so both sets are cut to the same size.
    precision, recall = precision_and_recall(x[:fewer], y[:fewer])
    # With more rows than this, nearly all of KID's error comes from the smaller set.
    kid, kid_se = kernel_distance(x[: 4 * fewer], y[: 4 * fewer])
    return {
        "fd": frechet_distance(samples.gaussian, reference.gaussian),
        "kid": kid,
        "kid_se": kid_se,
        "precision": precision,
        "recall": recall,
        "swd": sliced_wasserstein(*(sorted_projections(rows, directions) for rows in (x, y))),
    }
