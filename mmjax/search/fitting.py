"""Fitting a corrector of any method: its marginals, its training, and `fit_corrector`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
from jaxtyping import ArrayLike, Float, PRNGKeyArray, PyTree

from mmjax.correctors import CORRECTORS
from mmjax.correctors.interface import Corrector, CorrectorMethod, FitContext
from mmjax.errors import UserError, look_up
from mmjax.evaluation.examples import FEWEST, Examples
from mmjax.fields import BatchLike, Field, are_classes, field_arguments, ignoring_cond
from mmjax.flows.fingerprint import fingerprint, matching_fingerprint
from mmjax.flows.flow import Flow, retraced
from mmjax.processes import by_leader
from mmjax.randomness import derive_seed, seed_of
from mmjax.sampling.source import SourceDistribution
from mmjax.sampling.spec import SamplerSpec
from mmjax.search.problem import check_counts, examples_of, paired_with
from mmjax.sliced.conditions import Conditions, fit_conditions
from mmjax.solvers.integrate import time_grid
from mmjax.storage.marginal_store import MarginalStore
from mmjax.storage.paths import as_path
from mmjax.storage.store import Store, locked_stage
from mmjax.storage.tensors import digest
from mmjax.training.loop import steps_done, train, trained_weights
from mmjax.training.marginals import Ends, MarginalBatches, Marginals, fill_store
from mmjax.training.progress import progress_bar
from mmjax.training.step import Loss, TrainConfig, Trainer

CORRECTOR_FILE = "corrector.safetensors"
# A marginal that a method asks for whole is held in memory.
_MOST_PATHS = 50_000
_POSITIVE = ("sigma", "train_steps", "batch_size", "learning_rate", "steps", "knots")


def fit_corrector(
    method: str | CorrectorMethod,
    velocity: Field,
    data: BatchLike,
    *,
    key: PRNGKeyArray,
    steps: int | None = None,
    times: Float[ArrayLike, " times"] | None = None,
    solver: str = "rk4",
    at_steps: Sequence[int] | None = None,
    cond: PyTree | None = None,
    source: BatchLike | None = None,
    workdir: str | Path | None = None,
    count: int = 20_000,
    solve_batch_size: int = 512,
    **settings: Any,
) -> Corrector:
    """Fits a corrector that moves a sampler's forward marginals towards the backward marginals.

    Args:
        method: "score", "classifier", "guidance", "flow_corrector", "sliced", "moments"
            or "denoiser"; another name in `CORRECTORS`; or a `CorrectorMethod`.
        velocity: The frozen flow, `velocity(t, x)`.
        data: [examples, *shape], real examples, which a `Flow` with latents encodes. The 15% that
            `improve` holds out by default are not used.
        key: The source of all randomness.
        steps: The number of uniform steps of the sampler that it will correct.
        times: Any increasing grid from 0 to 1, in place of `steps`.
        solver: The name of that sampler's solver.
        at_steps: The indices of the grid's times to fit it for, where -1 is the last. The default
            is all of them, or the last for a method that takes a single time.
        cond: A batched pytree with each example's conditions, if the flow takes any. For
            "guidance", each example's class, which the flow does not take.
        source: [points, *shape] that the flow starts from, if not standard normal noise.
        workdir: A folder in which the fit resumes after a kill.
        count: The number of forward samples, and the maximum number of examples that are used.
        solve_batch_size: The most samples that are solved at once.
        **settings: The method's own, such as `sigma` or `train_steps`. Lengths such as `sigma`
            follow the spread of the data by default.

    Returns:
        A `Corrector`. `corrector(t, x)`, or `corrector(t, x, cond)`, is a displacement of the
        shape of `x`. Give it to `sample` with a schedule, or to `improve` to have one tuned.

    Example:
        >>> small = {"train_steps": 50, "net": {"width": 16}}
        >>> score = mmjax.fit_corrector("score", velocity, data, key=key, steps=2, **small)
        >>> schedule = mmjax.Schedule(alpha=[0, 0, 1.0])
        >>> mmjax.sample(velocity, x0, steps=2, corrector=score, schedule=schedule).shape
        (64, 2)
    """
    method, flow = get_method(method, **settings), retraced(velocity)
    check_counts(count, solve_batch_size)
    base = SamplerSpec.of(solver, time_grid(steps, times))
    if not isinstance(solver, str) or (base.times[0], base.times[-1]) != (0, 1):
        raise UserError("Give a solver by its name in mmjax.SOLVERS, and times from 0 to 1.")
    fitted_steps = corrected_steps(
        method, np.ravel(at_steps if at_steps is not None else []).tolist(), base.steps
    )
    # `improve` holds out the same examples, so it can check this corrector on the same `data`.
    examples, _ = examples_of(flow, "data", data, cond, solve_batch_size).split(count)
    if len(examples.x) < FEWEST:
        raise UserError(f"A corrector needs {FEWEST} or more examples, not {len(examples.x)}.")
    if method.adds_classes:
        if not len(fit_conditions(examples.cond).labels) or not are_classes(examples.cond):
            raise UserError("Class guidance needs cond=, with a whole number for each example.")
        flow = flow.wrapped(ignoring_cond)
    start = SourceDistribution(None, examples.cond)
    if source is not None:
        paired = paired_with(source, cond)
        points = Examples.checked("source", source, paired).at_most(count)
        if points.x.shape[1:] != examples.x.shape[1:]:
            raise UserError(f"source has shape {points.x.shape}, and data {examples.x.shape}.")
        start = SourceDistribution(points.x, examples.cond if paired is None else points.cond)
    inputs = stage_inputs(workdir, "corrector", flow, examples.x.shape[1:], start, examples)
    with locked_stage(
        workdir, "corrector", inputs | {"count": count, "seed": seed_of(key)}
    ) as store:
        fitter = Fitter(flow, examples, start, count, solve_batch_size, seed_of(key), store)
        return fitter.fit(method_name(method), method, base, fitted_steps, math.inf)


@dataclass(frozen=True)
class Fitter:
    """Fits correctors to examples in memory. Forward samples start from `source`."""

    flow: Flow
    data: Examples
    source: SourceDistribution
    count: int
    batch_size: int
    seed: int
    store: Store

    def fit(
        self,
        name: str,
        method: CorrectorMethod,
        base: SamplerSpec,
        steps: Sequence[int],
        max_cost: float,
    ) -> Corrector:
        inputs = {"settings": asdict(method), "base": base.record(), "at_steps": steps}
        stage = self.store.stage(name, inputs | {"max_cost": f"{max_cost:.6g}"}, method.version)
        context = self.context(base, steps, max_cost, stage.folder, name)
        params = stage.params(CORRECTOR_FILE, lambda: method.fit(context))
        return Corrector(method, params, method.build(params, self.flow), base, tuple(steps))

    def context(
        self,
        base: SamplerSpec,
        steps: Sequence[int],
        max_cost: float,
        folder: Path = Path(),
        name: str = "",
    ) -> FitContext:
        return fit_context(
            self.flow,
            np.array(base.times)[list(steps)],
            partial(self.marginals, base, steps),
            self.data,
            fit_conditions(self.data.cond),
            count=self._paths("forward"),
            max_cost=max_cost,
            seed=self.seed,
            folder=folder,
            name=name,
        )

    def _paths(self, side: str) -> int:
        points = self.data.x if side == "backward" else self.source.points
        return self.count if points is None else min(len(points), self.count)

    def marginals(self, base: SamplerSpec, steps: Sequence[int], side: str) -> Marginals:
        key, shape = jax.random.key(derive_seed(self.seed, "forward")), self.data.x.shape[1:]
        backwards, count = side == "backward", self._paths(side)
        stage = self.store.stage(side, {"base": base.record(), "at_steps": steps})
        store = MarginalStore(stage.folder, (len(steps), count, *shape))

        def ends(start: int, stop: int) -> Ends:
            if backwards:
                return self.data.take(slice(start, stop))
            x, _, cond = self.source.start(key, np.arange(start, stop), shape)
            return x, cond

        sampler = base.build(self.flow, shape, self.source)
        fill_store(store, sampler, ends, steps, backwards=backwards, batch_size=self.batch_size)
        cond = self.data.cond if backwards else jax.device_get(self.source.cond(key, count))
        return Marginals(store, np.array(base.times)[list(steps)], np.arange(len(steps)), cond=cond)


def fit_context(
    flow: Flow,
    times: Float[np.ndarray, " times"],
    solve: Callable[[str], Marginals],
    data: Examples,
    conditions: Conditions,
    *,
    count: int,
    max_cost: float,
    seed: int,
    folder: Path,
    name: str,
) -> FitContext:
    """`solve(side)` returns the "backward" or "forward" marginals. Training resumes in `folder`."""
    marginals = cache(solve)

    def train_network(
        network: nn.Module,
        loss: Loss,
        settings: Mapping[str, Any],
        sides: Sequence[str],
        prepare: Callable[..., tuple[Any, ...]] = lambda rng, batch: batch,
        shape: tuple[int, ...] = data.x.shape[1:],
    ) -> PyTree:
        example = field_arguments(shape)
        # A finished network needs no marginals, which users may have deleted for their size.
        if steps_done(folder) == settings["train_steps"]:
            return trained_weights(network, example, folder)
        config = TrainConfig(
            **{f.name: settings[f.name] for f in fields(TrainConfig) if f.name in settings}
        )
        trainer = Trainer(
            network, example, loss, config, derive_seed(seed, name), settings.get("microbatch", 0)
        )
        stream = MarginalBatches(
            [marginals(side) for side in sides], derive_seed(seed, f"{name} data")
        )

        def batches(start: int, stop: int) -> tuple[Any, ...]:
            return prepare(np.random.default_rng([stream.seed, start]), stream(start, stop))

        return train(trainer, batches, directory=folder, name=name)

    return FitContext(
        flow=flow,
        times=times,
        backward=lambda time: marginals("backward").at(time, _MOST_PATHS),
        forward=lambda time: marginals("forward").at(time, _MOST_PATHS),
        data=data,
        count=min(count, _MOST_PATHS),
        repeats=data.repeats,
        conditions=conditions,
        max_cost=max_cost,
        seed=derive_seed(seed, name),
        train=train_network,
        progress=partial(progress_bar, name),
    )


def get_method(method: str | CorrectorMethod, **settings: Any) -> CorrectorMethod:
    """Returns the method of that name, or the one given, with `settings`."""
    if not isinstance(method, str | CorrectorMethod):
        raise UserError(f"A corrector method is a name or a CorrectorMethod, not {method!r:.80}.")
    method = look_up(CORRECTORS, method, "corrector")() if isinstance(method, str) else method
    known = {field.name: field for field in fields(method)}
    if other := set(vars(method)) - set(known):
        raise UserError(
            f"{method_name(method)}'s {', '.join(sorted(other))} would not be saved. "
            "Make the method a frozen dataclass, with its settings as fields."
        )
    for name, value in settings.items():
        look_up(known, name, f"setting of {method_name(method)}")
        if name in _POSITIVE and not (
            value is None or (isinstance(value, int | float) and value > 0)
        ):
            raise UserError(f"{name} must be above 0, not {value!r}.")
    return replace(method, **settings)


def method_name(method: CorrectorMethod) -> str:
    """Returns its name in `CORRECTORS`, or else that of its class."""
    kind = type(method)
    return next((name for name, each in CORRECTORS.items() if each is kind), kind.__name__)


def corrected_steps(method: CorrectorMethod, at_steps: Sequence[int], last: int) -> tuple[int, ...]:
    """Returns the indices of the times to fit it for. In `at_steps`, -1 is the `last`."""
    at_steps = at_steps or ([last] if method.single_time else range(last + 1))
    if not all(isinstance(n, int) and -1 <= n <= last for n in at_steps):
        raise UserError(f"at_steps must be from 0 to {last}, the sampler's steps, or -1.")
    steps = tuple(sorted({last if n == -1 else n for n in at_steps}))
    if method.single_time and len(steps) > 1:
        raise UserError("at_steps must name one time for this corrector.")
    return steps


def stage_inputs(
    workdir: str | Path | None,
    kind: str,
    flow: Flow,
    shape: tuple[int, ...],
    source: SourceDistribution,
    *arrays: PyTree,
) -> dict[str, Any]:
    """Checks the flow, and returns what a stage of this `kind` knows it and the `arrays` by."""
    outputs = fingerprint(flow.velocity, shape, source.conditions)
    if not workdir:
        return {}
    earlier = (inputs.get("flow") for inputs in Store(as_path(workdir)).earlier_inputs(kind))
    numbers = eqx.filter((source, arrays), eqx.is_array_like)
    leaves = {str(n): np.asarray(leaf) for n, leaf in enumerate(jax.tree.leaves(numbers))}
    inputs = {"arrays": digest(leaves), "nfe": flow.nfe, "flops": flow.flops}
    # The fingerprint sees only two of the prompts.
    inputs |= {"prompts": flow.pipeline.prompts} if flow.pipeline else {}
    return by_leader(lambda: inputs | {"flow": matching_fingerprint(outputs, earlier)})
