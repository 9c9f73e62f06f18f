"""Distances from samples to a reference set, on the values that users get."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Float

from mmjax.data.dataset import Examples, Subset
from mmjax.data.units import Units
from mmjax.metrics.frechet import Gaussian, fit_gaussian, frechet_distance
from mmjax.metrics.sliced_wasserstein import (
    random_directions,
    sliced_wasserstein,
    sorted_projections,
)


class Judge:
    """Measures quantised images as pixels in [-1, 1], and rows in the flow's own space."""

    def __init__(self, reference: Subset, units: Units) -> None:
        self._reference, self._units = reference, units
        self._directions = random_directions(math.prod(units.shape))

    def fd(self, batches: Iterable[Examples]) -> float:
        return frechet_distance(fit_gaussian(self._features(batches)), self._gaussian)

    def metrics(self, examples: Subset) -> dict[str, float]:
        swd = sliced_wasserstein(self._project(examples), self._projections)
        return {"fd": self.fd(examples.batches()), "swd": swd}

    @cached_property
    def _gaussian(self) -> Gaussian:
        return fit_gaussian(self._features(self._reference.batches()))

    @cached_property
    def _projections(self) -> Float[np.ndarray, "directions count"]:
        return self._project(self._reference)

    def _project(self, examples: Subset) -> Float[np.ndarray, "directions count"]:
        return sorted_projections(self._features(examples.batches()), self._directions)

    def _features(self, batches: Iterable[Examples]) -> Iterator[Float[np.ndarray, "batch size"]]:
        return (self._units.encode(batch).reshape(len(batch), -1) for batch in batches)
