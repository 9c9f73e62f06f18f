"""The training loop and its log. Given a trainer and batches, it returns EMA weights."""

import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
from clu.metrics import Average
from jaxtyping import PyTree, UInt8
from threadpoolctl import threadpool_limits

from mmjax.devices import on_each, on_own_devices
from mmjax.errors import UserError
from mmjax.fields import Arguments, Scalar
from mmjax.processes import leads, several
from mmjax.storage.checkpoints import open_checkpoints
from mmjax.storage.files import read_record, write_record
from mmjax.training.interruption import holding_signals
from mmjax.training.progress import progress_bar
from mmjax.training.step import Metrics, State, Trainer
from mmjax.training.validation import Validation

# `batches(start, stop)` returns examples `start` to `stop` of an endless, deterministic stream.
type Batches = Callable[[int, int], tuple[PyTree, ...]]

_LOG_EVERY = 50
# Asking other processes whether to stop drains the devices' queue, so it is done only so often.
_ASK_EVERY = 8
_LOADERS = min(max((os.cpu_count() or 1) // 2, 1), 8)


def train(
    trainer: Trainer,
    batches: Batches,
    *,
    directory: Path,
    name: str,
    preview: Callable[[PyTree], np.ndarray] | None = None,
    validation: Validation | None = None,
) -> PyTree:
    """Returns the EMA weights. Training resumes from `directory`, and saves on a stop signal.

    Each step depends only on the seed and the step number, so a resumed run equals an uninterrupted
    run. `preview(ema)` makes an image for TensorBoard at each regular checkpoint. With
    `validation`, the last checkpoint's EMA weights are those that had the lowest validation loss.
    """
    train_config = trainer.train_config
    with holding_signals() as stopping, open_checkpoints(directory / "checkpoints") as checkpoints:
        done = saved = checkpoints.step
        if done == train_config.train_steps:
            return trained_weights(trainer.network, trainer.example, directory)
        if done:
            like = trainer.abstract_state()._asdict()
            like |= {"best": jax.eval_shape(validation.initial, like["ema"])} if validation else {}
            restored = checkpoints.restore(like, on_each(jax.devices()))
            best, start = restored.pop("best", None), State(**restored)
        else:
            start = trainer.initial_state()
            best = validation and validation.initial(start.ema)
        with (
            closing(TrainingLog(directory, done)) as log,
            progress_bar(name, "steps", train_config.train_steps, done) as bar,
            closing(take_steps(trainer, start, batches, done)) as steps,
        ):
            for step, state, metrics in steps:
                log.add(metrics)
                bar.update()
                last, validated = step == train_config.train_steps, {}
                if validation and best and (last or step % validation.every == 0):
                    best, loss = validation.update(best, state.ema)
                    validated = {"validation": float(loss)}
                    state = state._replace(ema=best.weights) if last else state
                due = step % train_config.checkpoint_every == 0 or last
                stop = (due or not several() or step % _ASK_EVERY == 0) and stopping()
                if due or stop or validated or step % _LOG_EVERY == 0:
                    means = log.take_means()
                    if not np.isfinite(list(means.values())).all():
                        raise _diverged(name, step, saved, directory)
                    log.scalars(step, means | validated)
                    bar.set_postfix(loss=means["loss"], refresh=False)
                if due or stop:
                    image = preview(on_own_devices(state.ema)) if preview and not stop else None
                    log.save(step, image)
                    checkpoints.save(
                        saved := step, state._asdict() | ({"best": best} if best else {})
                    )
                if stop:
                    break
    return on_own_devices(state.ema)


def take_steps(
    trainer: Trainer, state: State, batches: Batches, done: int = 0
) -> Generator[tuple[int, State, Metrics]]:
    """Yields each step after step `done`, while other threads load the next batches."""
    size, last = trainer.train_config.batch_size, trainer.train_config.train_steps

    def load(step: int) -> list[PyTree]:
        return trainer.microbatches(batches((step - 1) * size, step * size))

    # NumPy's idle threads would spin on the cores that a step runs on.
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(_LOADERS, "batches") as loaders:
        ahead, previous_loss = _LOADERS + 1, None
        pending = deque(loaders.submit(load, n) for n in range(done + 1, last + 1)[:ahead])
        for step in range(done + 1, last + 1):
            state, metrics = trainer.step(state, step, pending.popleft().result())
            if step + ahead <= last:
                pending.append(loaders.submit(load, step + ahead))
            # Queue at most one step on the devices, so that a signal is handled soon.
            jax.block_until_ready(previous_loss)
            previous_loss = metrics["loss"]
            yield step, state, metrics


def steps_done(directory: Path) -> int:
    if not (directory / "checkpoints").exists():
        return 0
    with open_checkpoints(directory / "checkpoints") as checkpoints:
        return checkpoints.step


def trained_weights(network: nn.Module, example: Arguments, directory: Path) -> PyTree:
    """Returns the EMA weights of the newest checkpoint that `train` left in `directory`."""
    like = jax.eval_shape(network.init, jax.random.key(0), *example)
    with open_checkpoints(directory / "checkpoints", read_only=True) as checkpoints:
        return on_own_devices(checkpoints.restore({"ema": like}, on_each(jax.devices()))["ema"])


def _diverged(name: str, step: int, saved: int, directory: Path) -> UserError:
    kept = f"The last good checkpoint, of step {saved}, is kept in {directory}." if saved else ""
    return UserError(
        f"The {name} loss or its gradient was not finite by step {step}, so training stopped. "
        f"Lower {name}.learning_rate, or check the scale of the data. {kept}".strip()
    )


def read_history(directory: Path) -> list[dict[str, float]]:
    path = directory / "history.json"
    return read_record(path)["history"] if path.exists() else []


class TrainingLog:
    """TensorBoard events, and a history for the report's curves.

    It continues the log in `directory` after step `done`, and drops any later entries.
    """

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
