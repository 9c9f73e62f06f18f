"""The statistics of a set of features, in bounded memory, and the distances between two sets."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mmjax.metrics.frechet import Gaussian, fit_gaussian, frechet_distance
from mmjax.metrics.kernel import kernel_distance
from mmjax.metrics.neighbours import precision_and_recall
from mmjax.metrics.sliced_wasserstein import (
    random_directions,
    sliced_wasserstein,
    sorted_projections,
)

MOST_KEPT = 10_000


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
                kept = np.empty((min(count, MOST_KEPT), batch.shape[1]), batch.dtype)
            where = positions[start : start + len(batch)]
            kept[where[where < MOST_KEPT]] = batch[where < MOST_KEPT]
            start += len(batch)
            yield batch

    gaussian = fit_gaussian(keeping())
    return Statistics(gaussian, kept)


def fd(samples: Statistics, reference: Statistics) -> dict[str, float]:
    return {"fd": frechet_distance(samples.gaussian, reference.gaussian)}


def kid(samples: Statistics, reference: Statistics) -> dict[str, float]:
    # With more rows than this, nearly all of the error comes from the smaller set.
    most = 4 * min(len(samples.kept), len(reference.kept))
    value, error = kernel_distance(samples.kept[:most], reference.kept[:most])
    return {"kid": value, "kid_se": error}


# The metrics that a schedule can be tuned for.
CRITERIA = {"fd": fd, "kid": kid}


def distances(samples: Statistics, reference: Statistics) -> dict[str, float]:
    x, y = samples.kept, reference.kept
    fewer, directions = min(len(x), len(y)), random_directions(x.shape[1])
    # A ball's radius depends on the set's size, so both sets are cut to the same size.
    precision, recall = precision_and_recall(x[:fewer], y[:fewer])
    return {
        **fd(samples, reference),
        **kid(samples, reference),
        "precision": precision,
        "recall": recall,
        "swd": sliced_wasserstein(*(sorted_projections(rows, directions) for rows in (x, y))),
    }
