"""The metrics that a run and `compare` report, measured on the values that users get."""

from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mmjax.data.columns import Table
from mmjax.data.dataset import Dataset, Examples, Subset
from mmjax.data.units import Units
from mmjax.experiment.context import Context
from mmjax.experiment.features import PIXELS, Features, pixel_features
from mmjax.experiment.tables import MOST_ROWS
from mmjax.metrics.distances import Gaussian, Statistics, distances, summarise
from mmjax.metrics.neighbours import Nearest, nearest
from mmjax.metrics.two_sample import c2st
from mmjax.storage.cache import cached
from mmjax.storage.files import remove
from mmjax.storage.samples import read_npz
from mmjax.storage.store import Store
from mmjax.storage.tensors import Tensors
from mmjax.training.feature_classifier import predict_labels
from mmjax.training.progress import progress_bar

MOST_CHECKED_FOR_COPIES = 2_000
_MOST_FOR_C2ST = 5_000


def stored_samples(path: Path) -> Subset:
    return Subset.whole(Dataset(read_npz(path)))


def stored_row(stage: Store, draw: Callable[[Path], dict[str, Any]]) -> tuple[dict[str, Any], Path]:
    """Returns what `draw(file)` measured, and that file. Deleted samples are drawn anew."""
    if not (samples := stage.folder / "samples.npz").exists():
        remove(stage.folder / "measures.json")
    return stage.record("measures", lambda: draw(samples)), samples


class SampleMetrics:
    def __init__(self, run: Context, count: int) -> None:
        """`count` is that of each row's samples."""
        settings, reference, real = run.config.evaluation, run.splits.test, run.splits.train
        if settings.reference == "train":
            reference, real = real, reference
        self._reference = reference.at_most(settings.reference_count or len(reference))
        self._run, self._real = run, real.at_most(count)
        self._count = count
        self._reference_set = ReferenceSet(self._reference, run.features)

    def of_row(self, samples: Path, asked: np.ndarray | None = None) -> dict[str, Any]:
        """Returns a row's `metrics` and `samples`, for a stage's file and any `asked` labels."""
        metrics = self._metrics(samples.parent.name, lambda: stored_samples(samples))
        if asked is not None and self._run.config.evaluation.features == "classifier":
            seen = predict_labels(self._run.splits.train, stored_samples(samples))
            metrics["class_accuracy"] = float(np.mean(seen == asked))
        return {"metrics": metrics, "samples": samples.relative_to(self._run.workdir).as_posix()}

    def summary(self) -> dict[str, Any]:
        """Returns what results.json says of the reference, and how real data scores."""
        run, (train, _, test) = self._run, self._run.splits
        name = [*(part.digest() for part in (self._real, train, test)), run.config.data.flip]
        # Training examples are all copies, so the chance rate of those is the test split's.
        metrics = self._metrics([*name, run.units.scale], lambda: self._real, suspects=test)
        return {
            "count": self._count,
            "real": {"count": len(self._real), "metrics": metrics},
            "reference": {"split": run.config.evaluation.reference, "count": len(self._reference)},
            "protocol": run.features.protocol,
        }

    def _metrics(
        self, name: object, read: Callable[[], Subset], suspects: Subset | None = None
    ) -> dict[str, float]:
        run, inputs = self._run, {"examples": name, "protocol": self._reference_set.protocol}

        def measure() -> dict[str, float]:
            examples, train, flip = read(), run.splits.train, run.config.data.flip
            _, nearest = find_copies(suspects or examples, train, run.units, flip)
            return self._reference_set.metrics(examples) | {"copies": nearest.copies}

        def of_table() -> dict[str, float]:
            examples = read()
            # As with copies, what real data scores is the test split's share.
            valid = self._table.allows((suspects or examples)[:]).all(axis=1).mean()
            return {"valid": float(valid), "c2st": c2st_of(examples, self._reference)}

        inputs |= {"units": run.units.record()} if run.units.table else {}
        stage = run.store.stage("metrics", inputs)
        found = stage.record("metrics", measure)
        return found | stage.record("table", of_table) if run.is_table else found

    @cached_property
    def _table(self) -> Table:
        run = self._run
        return run.units.table or Table.fit(run.splits.train.at_most(MOST_ROWS)[:])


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
        found = distances(self.summarise(examples), self._statistics)
        standard = self._features.is_fid(len(examples), len(self._reference))
        return found | ({"fid": found["fd"]} if standard else {})

    @cached_property
    def _statistics(self) -> Statistics:
        if self.protocol["features"] == PIXELS:
            return self.summarise(self._reference)

        def compute() -> Tensors:
            gaussian, kept = self.summarise(self._reference)
            return {"gaussian": gaussian._asdict(), "kept": kept}

        stored = cached("statistics", self.protocol, compute)
        return Statistics(Gaussian(**stored["gaussian"]), stored["kept"])

    def summarise(self, examples: Subset) -> Statistics:
        def batches() -> Iterator[Examples]:
            for batch in examples.batches():
                yield batch
                bar.update(len(batch))

        with progress_bar("features", "examples", len(examples)) as bar:
            return summarise(self._features.extract(batches()), len(examples))


def c2st_of(samples: Subset, reference: Subset) -> float:
    count = min(len(samples), len(reference), _MOST_FOR_C2ST)
    return c2st(*(side.at_most(count)[:].reshape(count, -1) for side in (reference, samples)))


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
