"""The metrics stage: stored samples, and real data beside them, against the run's reference."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmjax.data.dataset import Dataset, Subset
from mmjax.experiment.context import Context
from mmjax.experiment.reference import ReferenceSet, find_copies
from mmjax.storage.files import remove
from mmjax.storage.samples import read_npz
from mmjax.storage.store import Store
from mmjax.training.feature_classifier import predict_labels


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

        return run.store.stage("metrics", inputs).record("metrics", measure)
