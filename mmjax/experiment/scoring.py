"""The metrics stage: stored samples, and real data beside them, against the run's reference."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmjax.data.dataset import Dataset, Subset
from mmjax.experiment.context import Context
from mmjax.experiment.reference import ReferenceSet, find_copies
from mmjax.experiment.workdir import stage
from mmjax.storage.files import read_record, write_record
from mmjax.storage.samples import read_npz
from mmjax.training.feature_classifier import predict_labels


def stored_samples(path: Path) -> Subset:
    return Subset.whole(Dataset(read_npz(path)))


class Scorer:
    def __init__(self, run: Context, count: int) -> None:
        """`count` is that of each row's samples."""
        settings, reference, real = run.config.evaluation, run.splits.test, run.splits.train
        if settings.reference == "train":
            reference, real = real, reference
        self._reference = reference.at_most(settings.reference_count or len(reference))
        self._run, self._real = run, real.at_most(count)
        self._count = count
        self._judge = ReferenceSet(self._reference, run.features)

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
        run, inputs = self._run, {"examples": name, "protocol": self._judge.protocol}
        record = stage(run.workdir, "metrics", inputs, announce=False) / "metrics.json"
        if not record.exists():
            examples, train, flip = read(), run.splits.train, run.config.data.flip
            _, nearest = find_copies(suspects or examples, train, run.units, flip)
            write_record(record, self._judge.metrics(examples) | {"copies": nearest.copies})
        return read_record(record)
