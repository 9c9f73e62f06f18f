"""The diagnosis stages: a few paths of each kind, measured, and laid out for the report."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.tree_util import Partial

from mmjax.evaluation.diagnosis import bounds_beside_exact, in_the_plane, marginal_distances
from mmjax.experiment.context import Context, Trained, base_spec, class_count
from mmjax.experiment.correctors import steps_of
from mmjax.experiment.marginals import PathEnds
from mmjax.experiment.report.plots import TIMES_SHOWN
from mmjax.sampling.spec import SamplerSpec
from mmjax.storage.samples import read_npz
from mmjax.storage.tensors import Tensors, read_tensors, write_tensors
from mmjax.training.batching import DivergenceError, equal_batch_size, map_batches
from mmjax.training.marginals import Paths, solve_paths

type Findings = tuple[Tensors, dict[str, Any]]

_SIDES = ("forward", "backward")
# Of the data's spread. Past this, backward paths end on other things than the data.
_WORST_ROUND_TRIP = 0.25

_log = logging.getLogger(__name__)


class Diagnosis:
    def __init__(self, run: Context, flow: Trained) -> None:
        self._run, self._flow, self._base = run, flow, base_spec(run.config)
        starts = run.starts("train", min(run.config.diagnosis.count, len(run.splits.train)))
        self._source, self._count = starts.source, starts.samples
        self._sampler = run.sampler(self._base, flow, starts.source)
        self._batch_size = equal_batch_size(self._count, run.config.batch_size)
        self._solve = partial(solve_paths, self._sampler, batch_size=self._batch_size)
        self._ends = {s: PathEnds(run, s, self._count)(0, self._count) for s in _SIDES}

    def of_flow(self) -> dict[str, Any]:
        """Returns the distance between the marginals at each time, and the round-trip error."""
        found = self._stage("diagnosis", {}, self._measure_flow)
        error = found["round_trip"]
        found["warning"] = None
        steps = (steps_of(self._run.config, name) for name in self._run.config.correctors)
        inverts = any(min(each) < self._base.steps for each in steps)
        if inverts and (error is None or error > _WORST_ROUND_TRIP):
            missed = "diverges" if error is None else f"misses it by {error:.0%} of its spread"
            found["warning"] = (
                f"Data that is inverted and pushed forward again {missed}, so the backward "
                "marginals before the last time can't be trusted. Raise sampler.steps, or use a "
                "solver of higher order."
            )
            _log.warning("Warning: %s", found["warning"])
        return found

    def of_correctors(
        self, correctors: Mapping[str, Trained], rows: list[dict[str, Any]]
    ) -> dict[str, Any]:
        """Returns where the figures of corrected rows are, and in two dimensions the bounds."""
        inputs = {"rows": {row["name"]: row["samples"] for row in rows}}
        inputs |= {"features": self._run.features.protocol}
        inputs |= {"correctors": {name: part.name for name, part in correctors.items()}}
        return self._stage("changes", inputs, lambda: self._measure_correctors(correctors, rows))

    def _stage(
        self, kind: str, inputs: dict[str, Any], measure: Callable[[], Findings]
    ) -> dict[str, Any]:
        solve = {"flow": self._flow.name, "sampler": self._base.solver_name, "count": self._count}
        path = self._run.store.stage(kind, solve | inputs).folder / "points.safetensors"
        if not path.exists():
            write_tensors(path, *measure())
        return read_tensors(path)[1] | {kind: path.relative_to(self._run.workdir).as_posix()}

    @cached_property
    def _paths(self) -> list[Paths] | None:
        """The forward and the backward marginals at every time, unless a solve diverges."""
        steps = range(self._base.steps + 1)
        try:
            return [self._solve(self._ends[s], steps, backwards=s == "backward") for s in _SIDES]
        except DivergenceError:
            return None

    def _measure_flow(self) -> Findings:
        if self._paths is None:
            return {}, {"round_trip": None}
        (forward, backward), grid = self._paths, np.asarray(self._sampler.grid)
        data, classes = self._ends["backward"]
        try:
            again = self._solve((backward[0], classes), [len(grid) - 1], backwards=False)
        except DivergenceError:
            return {}, {"round_trip": None}
        spread = max(np.var(data, axis=0).mean(), 1e-12)
        missed = np.mean((again[0].astype(float) - data) ** 2) / spread
        distances, chance = marginal_distances(forward, backward)
        shown = _spread_out(range(len(grid)))
        planes = {f"{grid[n]:.3g}": in_the_plane(forward[n], backward[n]) for n in shown}
        record = {"times": grid.tolist(), "distances": distances, "chance": chance}
        return {"marginals": planes}, record | {"round_trip": float(np.sqrt(missed))}

    def _measure_correctors(
        self, correctors: Mapping[str, Trained], rows: list[dict[str, Any]]
    ) -> Findings:
        run, corrected = self._run, [row for row in rows if row["corrector"]]

        def features(row: dict[str, Any]) -> np.ndarray:
            samples = read_npz(run.workdir / row["samples"])[: self._count]
            return np.concatenate(list(run.features.extract([samples])))

        before = features(rows[0]) if corrected else 0
        moves = {row["name"]: np.linalg.norm(features(row) - before, axis=1) for row in corrected}
        tensors, record = {"changes": moves}, {}
        if "classifier" in correctors and self._paths:
            tensors["features"] = self._classifier_planes(correctors["classifier"], self._paths)
        if run.shape == (2,) and not run.classes and self._paths:
            specs = ((row["name"], SamplerSpec.from_record(row)) for row in rows)
            on_grid = {name: spec for name, spec in specs if spec.with_corrections() == self._base}
            longest = max(on_grid, key=lambda name: len(on_grid[name].corrections))
            sampler = run.sampler(on_grid[longest], self._flow, self._source, correctors)
            (forward, backward), key = self._paths, jax.random.key(run.seed("bounds"))
            if found := bounds_beside_exact(sampler, forward, backward, key):
                record["bounds"] = {"row": longest} | found
        return tensors, record

    def _classifier_planes(self, classifier: Trained, paths: list[Paths]) -> Tensors:
        run, grid = self._run, np.asarray(self._sampler.grid)
        classes = class_count(run.config, "classifier", run.classes)
        method, params = classifier.field.method, classifier.field.params
        apply = partial(method.module(params).apply, method="features")
        network = Partial(apply, params["weights"])

        def features(step: int, states: Paths, side: str) -> np.ndarray:
            batches = map_batches(
                lambda x, cond: _apply(network, grid[step], x, cond),
                states[step],
                self._ends[side][1] if classes else None,
                batch_size=self._batch_size,
            )
            return np.concatenate(list(batches))

        return {
            f"{grid[n]:.3g}": in_the_plane(*map(features, (n, n), paths, _SIDES))
            for n in _spread_out(steps_of(run.config, "classifier"))
        }


@jax.jit
def _apply(network: Callable[..., jax.Array], *arguments: Any) -> jax.Array:
    return network(*arguments)


def _spread_out(steps: Sequence[int]) -> list[int]:
    places = np.linspace(0, len(steps) - 1, TIMES_SHOWN).round().astype(int)
    return [steps[place] for place in np.unique(places)]
