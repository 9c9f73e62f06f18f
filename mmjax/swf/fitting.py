"""Fitting a sliced-Wasserstein flow stage by stage, with progress, and resuming after a kill."""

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
from jaxtyping import ArrayLike, Bool, Float, Int, Shaped

from mmjax.errors import UserError
from mmjax.fields import BatchLike, as_state
from mmjax.metrics.scaling import is_spatial
from mmjax.processes import by_leader
from mmjax.randomness import derive_seed, one_key_each
from mmjax.sliced.modes import has_rare_mode
from mmjax.sliced.pyramid import grid_for, plan
from mmjax.sliced.space import Space
from mmjax.sliced.stage import FittedStage, Points, fit_stage
from mmjax.sliced.transport import MapOptions
from mmjax.storage.files import remove
from mmjax.storage.sliced import read_stages, write_stages
from mmjax.storage.tensors import Tensors, digest, read_tensors, write_tensors
from mmjax.swf.model import SlicedFlow, load
from mmjax.training.batching import even_batch_size, map_batches
from mmjax.training.interruption import holding_signals
from mmjax.training.progress import progress_bar

FLOW = "flow.safetensors"
# Named by the method's version, so that a fit which another began starts afresh.
_PROGRESS = "progress-2.safetensors"
PREVIEWS = 8
_RIDERS_A_DEVICE = 10_000
# The particles may be gigabytes, so they are saved only as often as this share of the time allows.
_SHARE_FOR_SAVING = 0.03

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """The size and kind of a flow.

    Attributes:
        particles: Points that are moved to fit it. More make new samples better.
        directions: All that it will use. 0 is a dimension for every 50 particles, up to a million.
        knots: Quantiles of each 1-D map. Many fit the particles' accidents.
        local: Directions lie in small windows.
        pyramid: The resolution rises from coarse to fine.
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


class Ride(NamedTuple):
    """New points at the end of a flow, the first few on the way, and the time it took."""

    points: Points
    previews: Float[np.ndarray, "stages few *shape"]
    seconds: float


class Fitting:
    """A flow from noise to `data` that is yet to be fitted."""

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
        self.stages = plan(
            grid, directions, particles, local=settings.local, pyramid=settings.pyramid
        )
        self.directions = sum(stage.directions for stage in self.stages)
        self.record_gigabytes = 8e-9 * settings.knots * self.directions

    def identity(self) -> dict[str, Any]:
        """Returns all that the fitted flow depends on."""
        mask = {} if self.space.known is None else {"known": self.space.known}
        labels = None if self._labels is None else self._labels.astype(str)
        arrays = {"data": self._data} | mask | ({} if labels is None else {"labels": labels})
        settings = asdict(self._settings) | {"directions": self.directions}
        # Format 1 fitted all data with fixed knots, which lose a rare mode.
        settings |= {"adaptive": True} if self._options.adaptive else {}
        return settings | {"seed": self._seed, "data": digest(arrays)}

    def record(self, folder: Path | None) -> SlicedFlow:
        """Fits the flow and keeps it. With a `folder`, it resumes from there and is saved there."""
        if not (folder and (folder / FLOW).exists()):
            _log.info("The flow's record will take %.3g GB.", self.record_gigabytes)
        if folder is None:
            legs: list[FittedStage] = []
            self._fit(None, {}, lambda number, leg, state: legs.append(leg))
            return SlicedFlow(self.space, tuple(legs))
        files = [folder / f"leg-{number}.safetensors" for number in range(len(self.stages))]
        flow = load(folder / FLOW) if (folder / FLOW).exists() else self._record_in(folder, files)
        remove(*files, folder / _PROGRESS)
        return flow

    def apply(self, riders: Points, folder: Path | None, flow: SlicedFlow | None = None) -> Ride:
        """Takes new points through the recorded `flow`, or else along while it is fitted."""
        shown = previewed(len(flow.legs if flow else self.stages))
        previews = np.zeros((len(shown), *riders.x[:PREVIEWS].shape), np.float32)
        space = flow.space if flow else self.space
        size = even_batch_size(len(riders.x), _RIDERS_A_DEVICE * jax.device_count())

        def ride(number: int, leg: FittedStage, state: Tensors) -> None:
            started, points = time.perf_counter(), Points(state["riders"], riders.classes)
            moved = map_batches(lambda p: space.confine(leg(p)).x, points, batch_size=size)
            state["riders"] = np.concatenate(list(moved))
            state["seconds"] += time.perf_counter() - started
            state["previews"][shown == number] = state["riders"][:PREVIEWS]

        state: Tensors = {"riders": riders.x, "previews": previews, "seconds": np.zeros(())}
        if flow:
            for number, leg in enumerate(flow.legs):
                ride(number, leg, state)
        else:
            _log.info("A record would take %.3g GB. The samples ride along.", self.record_gigabytes)
            state = self._fit(folder, state, ride)
        return Ride(riders._replace(x=state["riders"]), state["previews"], float(state["seconds"]))

    def _record_in(self, folder: Path, files: list[Path]) -> SlicedFlow:
        done = read_tensors(folder / _PROGRESS)[1]["done"] if (folder / _PROGRESS).exists() else 0
        if not all(file.exists() for file in files[:done]):
            remove(folder / _PROGRESS)
            done = 0
        legs = [read_stages(file)[0][0] for file in files[:done]]

        def keep(number: int, leg: FittedStage, state: Tensors) -> None:
            legs.append(leg)
            known = {} if leg.known is None else {"known": leg.known}
            write_stages(files[number], [leg], self.space.shape, known)

        self._fit(folder, {}, keep)
        flow = SlicedFlow(self.space, tuple(legs))
        flow.save(folder / FLOW)
        return flow

    def _fit(
        self, folder: Path | None, state: Tensors, use: Callable[[int, FittedStage, Tensors], None]
    ) -> Tensors:
        """Fits the stages that are left. `use` gets each one, and may update the saved `state`."""
        space, done = self.space, 0
        data, particles = space.encode(self._data, self._labels), self._particles()
        if folder and (folder / _PROGRESS).exists():
            state, record = read_tensors(folder / _PROGRESS)
            particles, done = particles._replace(x=state.pop("particles", None)), record["done"]
        fitted, due = sum(stage.directions for stage in self.stages[:done]), 0.0
        with (
            holding_signals() if folder else nullcontext(lambda: False) as stopping,
            progress_bar("sliced flow", "directions", self.directions, fitted) as bar,
        ):
            for number, stage in list(enumerate(self.stages))[done:]:
                leg, particles = fit_stage(
                    particles,
                    data,
                    stage,
                    (self._seed, number),
                    options=self._options,
                    known=space.known,
                    on_step=bar.update,
                )
                particles = space.confine(particles)
                use(number, leg, state)
                last, now = number + 1 == len(self.stages), time.monotonic()
                stop = stopping()
                if folder and (last or stop or by_leader(partial(ge, now, due))):
                    left = {} if last else {"particles": particles.x}
                    write_tensors(folder / _PROGRESS, state | left, {"done": number + 1})
                    due = now + (time.monotonic() - now) / _SHARE_FOR_SAVING
                if stop:
                    break
        return state

    def _particles(self) -> Points:
        """Noise that no user's key gives, with the conditions of the examples in turn."""
        seed, count = derive_seed(self._seed, "particles"), self._settings.particles
        rows = np.resize(np.random.RandomState(seed).permutation(len(self._data)), count)
        return self.space.start(
            one_key_each(jax.random.key(seed), count),
            None if self._labels is None else self._labels[rows],
            None if self.space.known is None else self._data[rows],
        )


def previewed(stages: int) -> Int[np.ndarray, " shown"]:
    """Returns the numbers of the stages, a dozen at most, after which a ride keeps a preview."""
    return np.unique(np.linspace(0, stages - 1, 12).round().astype(int))
