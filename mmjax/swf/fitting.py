"""Fits a sliced-Wasserstein flow stage by stage, with a progress bar, and resumes after a kill."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from operator import ge
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Shaped

from mmjax.errors import UserError
from mmjax.fields import BatchLike, as_state
from mmjax.metrics.scaling import is_spatial
from mmjax.processes import by_leader
from mmjax.randomness import derive_seed, one_key_each
from mmjax.sliced.modes import has_rare_mode
from mmjax.sliced.pyramid import grid_for, schedule
from mmjax.sliced.space import Space
from mmjax.sliced.stage import FittedStage, Points, fit_stages
from mmjax.sliced.transport import MapOptions
from mmjax.storage.files import remove
from mmjax.storage.tensors import Tensors, digest, read_tensors, write_tensors
from mmjax.swf.model import SlicedFlow, load, read_stages, write_stages
from mmjax.training.batching import equal_batch_size, map_batches
from mmjax.training.interruption import holding_signals
from mmjax.training.progress import progress_bar

FLOW = "flow.safetensors"
# The name holds the method's version, so that a fit begun by another version starts again.
_PROGRESS = "progress-2.safetensors"
_HELD_OUT = "riders"  # The held-out samples' key in that file.
PREVIEWS, _PREVIEWED_STAGES = 8, 12
_SAMPLES_PER_DEVICE = 10_000
# The particles may be gigabytes, so saving them takes at most this fraction of the time.
_SAVING_FRACTION = 0.03

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The size and kind of a flow.

    Attributes:
        particles: The number of points that are moved during the fit. More give better samples.
        directions: The total number of directions. 0 means d · particles / 50 for data of dimension
            d, up to a million.
        knots: The number of quantiles of each 1-D map. Too many overfit the particles.
        local: Keep each direction within a small window.
        pyramid: Go from coarse to fine resolution.
    """

    particles: int = 40_000
    directions: int = 0
    knots: int = 16
    local: bool = True
    pyramid: bool = True

    def __post_init__(self) -> None:
        for name, least in [("particles", 2), ("directions", 0), ("knots", 2)]:
            if not isinstance(value := getattr(self, name), int | np.integer) or value < least:
                raise UserError(f"{name} must be a whole number from {least} up, not {value!r}.")
            object.__setattr__(self, name, int(value))


class HeldOutSamples(NamedTuple):
    """Held-out samples after the flow, the first few of them on the way, and the time taken."""

    points: Points
    previews: Float[np.ndarray, "stages few *shape"]
    seconds: float


class Fitting:
    """The fit of a flow from noise to `data`, before it has started."""

    def __init__(
        self,
        data: BatchLike,
        labels: Shaped[ArrayLike, " count"] | None,
        mask: Bool[ArrayLike, "*#shape"] | None,
        settings: Settings,
        seed: int,
    ) -> None:
        self._data = np.asarray(as_state(data), np.float32)
        if self._data.ndim < 2 or len(self._data) < 2 or not np.isfinite(self._data).all():
            raise UserError(
                "data must be two or more examples of finite numbers, such as [count, features] "
                f"or [count, height, width, channels]. Its shape is {self._data.shape}."
            )
        if self._data.ndim == 4 and self._data.shape[1] in (1, 3) and self._data.shape[3] > 4:
            raise UserError(f"Images must have their channels last, not {self._data.shape}.")
        self._labels = None if labels is None else np.asarray(labels)
        if self._labels is not None and self._labels.dtype.kind in "OS":
            self._labels = self._labels.astype(str)
        self.space, self._settings, self._seed = Space.fit(self._data, labels, mask), settings, seed
        spatial, particles = is_spatial(self._data), settings.particles
        grid = grid_for(self.space.shape, spatial)
        self._options = MapOptions(settings.knots, not spatial or has_rare_mode(self._data))
        directions = settings.directions or min(math.prod(grid) * -(-particles // 50), 10**6)
        self.stages = schedule(
            grid, directions, particles, local=settings.local, pyramid=settings.pyramid
        )
        self.directions = sum(stage.directions for stage in self.stages)
        self.record_gigabytes = 8e-9 * settings.knots * self.directions

    def identity(self) -> dict[str, Any]:
        """Returns everything that the fitted flow depends on."""
        mask = {} if self.space.known is None else {"known": self.space.known}
        labels = None if self._labels is None else self._labels.astype(str)
        arrays = {"data": self._data} | mask | ({} if labels is None else {"labels": labels})
        settings = asdict(self._settings) | {"directions": self.directions}
        # Format 1 fitted all data with fixed knots, which lose a rare mode.
        settings |= {"adaptive": True} if self._options.adaptive else {}
        return settings | {"seed": self._seed, "data": digest(arrays)}

    def record(self, folder: Path | None) -> SlicedFlow:
        """Fits the flow and keeps its maps. With a `folder`, it resumes and is saved there."""
        if folder is None:
            return self._record(None, [])
        files = [folder / f"leg-{number}.safetensors" for number in range(len(self.stages))]
        if (folder / FLOW).exists():
            flow = load(folder / FLOW)
        else:
            flow = self._record(folder, files)
            flow.save(folder / FLOW)
        remove(*files, folder / _PROGRESS)
        return flow

    def apply(
        self, held_out: Points, folder: Path | None, flow: SlicedFlow | None = None
    ) -> HeldOutSamples:
        """Applies `flow` to held-out samples. With none, applies each stage as it is fitted."""
        last = len(flow.stages if flow else self.stages) - 1
        shown = np.unique(np.linspace(0, last, _PREVIEWED_STAGES).round().astype(int))
        previews = np.zeros((len(shown), *held_out.x[:PREVIEWS].shape), np.float32)
        space = flow.space if flow else self.space
        size = equal_batch_size(len(held_out.x), _SAMPLES_PER_DEVICE * jax.device_count())
        state: Tensors = {_HELD_OUT: held_out.x, "previews": previews, "seconds": np.zeros(())}

        def move(number: int, stage: FittedStage) -> None:
            started, points = time.perf_counter(), held_out._replace(x=state[_HELD_OUT])
            moved = map_batches(lambda p: space.clip(stage(p)).x, points, batch_size=size)
            state[_HELD_OUT] = np.concatenate(list(moved))
            state["seconds"] += time.perf_counter() - started
            state["previews"][shown == number] = state[_HELD_OUT][:PREVIEWS]

        if flow:
            for number, stage in enumerate(flow.stages):
                move(number, stage)
        else:
            _log.info("Sampling while fitting: the maps would take %.3g GB.", self.record_gigabytes)
            self._fit(folder, state, move)
        samples = held_out._replace(x=state[_HELD_OUT])
        return HeldOutSamples(samples, state["previews"], float(state["seconds"]))

    def _record(self, folder: Path | None, files: list[Path]) -> SlicedFlow:
        """Fits the flow. With a `folder`, each stage is saved in its entry of `files`."""
        _log.info("The flow's recorded maps will take %.3g GB.", self.record_gigabytes)
        stages = []
        if folder and (folder / _PROGRESS).exists():
            done = files[: read_tensors(folder / _PROGRESS)[1]["done"]]
            if all(file.exists() for file in done):
                stages = [read_stages(file)[0][0] for file in done]
            else:
                remove(folder / _PROGRESS)

        def keep(number: int, stage: FittedStage) -> None:
            stages.append(stage)
            if folder:
                known = {} if stage.known is None else {"known": stage.known}
                write_stages(files[number], [stage], self.space.shape, known)

        self._fit(folder, {}, keep)
        return SlicedFlow(self.space, tuple(stages))

    def _fit(
        self, folder: Path | None, state: Tensors, on_stage: Callable[[int, FittedStage], None]
    ) -> None:
        """Fits the remaining stages, and calls `on_stage` with each stage's number and result.

        `on_stage` may update `state`, which is saved and restored along with the particles.
        """
        space, done, due = self.space, 0, 0.0
        data, particles = space.encode(self._data, self._labels), self._particles()
        if folder and (folder / _PROGRESS).exists():
            saved, record = read_tensors(folder / _PROGRESS)
            particles, done = particles._replace(x=saved.pop("particles", None)), record["done"]
            state.update(saved)
        fitted = sum(stage.directions for stage in self.stages[:done])
        fit = partial(fit_stages, options=self._options, known=space.known, after=space.clip)
        with (
            holding_signals() if folder else nullcontext(lambda: False) as stopping,
            progress_bar("sliced flow", "directions", self.directions, fitted) as bar,
        ):
            stages = fit(particles, data, self.stages, [self._seed], start=done, on_step=bar.update)
            for number, (stage, particles) in enumerate(stages, done):
                on_stage(number, stage)
                last, now, stop = number + 1 == len(self.stages), time.monotonic(), stopping()
                if folder and (last or stop or by_leader(partial(ge, now, due))):
                    left = {} if last else {"particles": particles.x}
                    write_tensors(folder / _PROGRESS, state | left, {"done": number + 1})
                    due = now + (time.monotonic() - now) / _SAVING_FRACTION
                if stop:
                    break

    def _particles(self) -> Points:
        """Returns noise that differs from any user's, with the examples' conditions in turn."""
        seed, count = derive_seed(self._seed, "particles"), self._settings.particles
        rows = np.resize(np.random.RandomState(seed).permutation(len(self._data)), count)
        return self.space.start(
            one_key_each(jax.random.key(seed), count),
            None if self._labels is None else self._labels[rows],
            None if self.space.known is None else self._data[rows],
        )
