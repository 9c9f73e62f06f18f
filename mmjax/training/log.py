"""The training log: TensorBoard events, and a history for the report's curves."""

from pathlib import Path

import jax
import numpy as np
from clu.metrics import Average
from jaxtyping import UInt8

from mmjax.fields import Scalar
from mmjax.processes import leads
from mmjax.storage.files import read_record, write_record


def read_history(directory: Path) -> list[dict[str, float]]:
    path = directory / "history.json"
    return read_record(path)["history"] if path.exists() else []


class TrainingLog:
    """Continues the log in `directory` after step `done`, and drops any later entries."""

    def __init__(self, directory: Path, done: int) -> None:
        # Imported here because it loads torch if that is installed, and sampling needs neither.
        from tensorboardX import SummaryWriter

        self._directory = directory
        self._history = [entry for entry in read_history(directory) if entry["step"] <= done]
        self._events = SummaryWriter(
            str(directory / "events"), purge_step=done + 1, write_to_disk=leads()
        )
        self._window: list[dict[str, Scalar]] = []

    def close(self) -> None:
        self._events.close()

    def add(self, metrics: dict[str, Scalar]) -> None:
        """Takes one step's metrics without waiting for the devices."""
        self._window.append(metrics)

    def take_means(self) -> dict[str, float]:
        """Returns the mean of each metric since the last call."""
        window, self._window = jax.device_get(self._window), []
        columns = {name: np.array([metrics[name] for metrics in window]) for name in window[0]}
        return {name: float(Average.from_model_output(v).compute()) for name, v in columns.items()}

    def scalars(self, step: int, means: dict[str, float]) -> None:
        self._history.append({"step": step} | means)
        for name, mean in means.items():
            self._events.add_scalar(name, mean, step)

    def save(self, step: int, image: UInt8[np.ndarray, "height width channels"] | None) -> None:
        if image is not None:
            self._events.add_image("samples", image, step, dataformats="HWC")
        self._events.flush()
        write_record(self._directory / "history.json", {"history": self._history})
