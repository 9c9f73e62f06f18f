"""How near samples are to a reference set, measured on the values that users get."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

from mmjax.data.dataset import Examples, Subset
from mmjax.data.units import Units
from mmjax.experiment.features import PIXELS, Features, pixel_features
from mmjax.metrics.frechet import Gaussian
from mmjax.metrics.neighbours import Nearest, nearest
from mmjax.metrics.statistics import Statistics, distances, summarise
from mmjax.storage.cache import cached
from mmjax.storage.tensors import Tensors
from mmjax.training.progress import progress_bar

MOST_CHECKED_FOR_COPIES = 2_000


class ReferenceSet:
    """The real examples that reported metrics are measured against, in given features."""

    def __init__(self, reference: Subset, features: Features) -> None:
        self._reference, self._features = reference, features

    @cached_property
    def protocol(self) -> dict[str, Any]:
        """All that the reference's statistics depend on."""
        reference = {"count": len(self._reference), "digest": self._reference.digest()}
        return self._features.protocol | {"reference": reference}

    def metrics(self, examples: Subset) -> dict[str, float]:
        found = distances(self._summarise(examples), self._statistics)
        standard = self._features.is_fid(len(examples), len(self._reference))
        return found | ({"fid": found["fd"]} if standard else {})

    @cached_property
    def _statistics(self) -> Statistics:
        if self.protocol["features"] == PIXELS:
            return self._summarise(self._reference)

        def compute() -> Tensors:
            gaussian, kept = self._summarise(self._reference)
            return {"gaussian": gaussian._asdict(), "kept": kept}

        stored = cached("statistics", self.protocol, compute)
        return Statistics(Gaussian(**stored["gaussian"]), stored["kept"])

    def _summarise(self, examples: Subset) -> Statistics:
        def batches() -> Iterator[Examples]:
            for batch in examples.batches():
                yield batch
                bar.update(len(batch))

        with progress_bar("features", "examples", len(examples)) as bar:
            return summarise(self._features.extract(batches()), len(examples))


def find_copies(
    samples: Subset, train: Subset, units: Units, flip: bool = False
) -> tuple[Examples, Nearest]:
    """Returns some of the samples, and their nearest training examples in the flow's space.

    With `flip`, the mirrored examples are searched too, and are numbered after the others.
    """

    def examples() -> Iterator[Examples]:
        yield from train.batches()
        yield from (batch[:, :, ::-1] for batch in (train.batches() if flip else ()))

    checked, pixels = samples.at_most(MOST_CHECKED_FOR_COPIES)[:], pixel_features(units)
    return checked, nearest(next(pixels.extract([checked])), pixels.extract(examples()))
