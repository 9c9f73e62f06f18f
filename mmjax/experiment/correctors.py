"""The stages of the correctors that a config names."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from ml_collections import ConfigDict

from mmjax.correctors.interface import Corrector, CorrectorMethod
from mmjax.correctors.network import NetworkCorrector
from mmjax.errors import UserError, explaining
from mmjax.evaluation.examples import Examples
from mmjax.experiment.config.defaults import NETWORKS
from mmjax.experiment.context import Context, Trained, base_spec, class_count, taking_classes
from mmjax.experiment.flow import training_inputs
from mmjax.experiment.marginals import marginal_inputs, marginals
from mmjax.experiment.workdir import in_use
from mmjax.fields import Field, Params
from mmjax.flows.flow import as_flow
from mmjax.search.fitting import CORRECTOR_FILE, corrected_steps, fit_context, get_method
from mmjax.sliced.conditions import Conditions
from mmjax.storage import format_1
from mmjax.storage.tensors import read_params
from mmjax.training.loop import steps_done

_CLASSIFIER_LOSS = ("sigma", "pgd_radius", "pgd_steps", "input_noise", "clip_final")


def method_of(config: ConfigDict, name: str) -> CorrectorMethod:
    """Returns the method with its section's settings. A run has already standardised its data."""
    settings = config[name].to_dict() if name in config else {}
    settings.pop("at_steps", None)
    return get_method(name, **settings, **({"standardise": False} if name in NETWORKS else {}))


def steps_of(config: ConfigDict, name: str) -> tuple[int, ...]:
    """Returns the indices of the times that a corrector is fitted for."""
    method = get_method(name)
    at_steps = config[name].at_steps if name in config else (-1,) * method.is_transport
    with explaining(f"Cannot use {name}.at_steps"):
        return corrected_steps(method, at_steps, config.sampler.steps)


def needed_marginals(run: Context, flow: str, name: str) -> tuple[str, ...]:
    """Returns the sides that are still needed. A finished corrector needs none."""
    method = method_of(run.config, name)
    folder = run.store.find(name, _inputs(run, flow, name), method.version).folder
    trained = isinstance(method, NetworkCorrector) and steps_done(folder) == method.train_steps
    return () if trained or (folder / CORRECTOR_FILE).exists() else method.sides


def fit_corrector_stage(run: Context, flow: Trained, name: str) -> Trained:
    config, method, steps = run.config, method_of(run.config, name), steps_of(run.config, name)
    stage = run.store.stage(name, _inputs(run, flow.name, name), method.version, announce=True)
    classes = class_count(config, name, run.classes)
    velocity = taking_classes(config, flow.field, bool(run.classes))

    def fit() -> Params:
        x, cond = run.training_examples
        context = fit_context(
            as_flow(velocity),
            _times(config, name),
            lambda side: marginals(run, flow, side, steps, labelled=bool(classes)),
            Examples(x, cond if classes else None),
            _as_conditions(classes),
            count=marginal_inputs(run, flow.name, "forward", steps)["count"],
            max_cost=math.inf,
            seed=config.seed,
            folder=stage.folder,
            name=name,
        )
        return method.fit(context)

    corrector = build_corrector(config, name, stage.params(CORRECTOR_FILE, fit), velocity)
    use = f" in {config[name].steps}" if name == "flow_corrector" else ""
    return Trained(corrector, stage.folder, name, use)


def build_corrector(config: ConfigDict, name: str, params: Params, velocity: Field) -> Corrector:
    method = method_of(config, name)
    field = method.build(params, as_flow(velocity))
    return Corrector(method, params, field, base_spec(config), steps_of(config, name))


def stored_params(
    config: ConfigDict, name: str, classes: int, shape: tuple[int, ...], folder: Path
) -> Params:
    """Returns the parameters in a finished corrector's stage."""
    if (folder / CORRECTOR_FILE).exists():
        return read_params(folder / CORRECTOR_FILE)

    def missing(*_: Any) -> NoReturn:
        raise UserError(f"{folder} holds no finished corrector. Run again to fit it anew.")

    # Format 1 has no such file. Its networks are in their last checkpoints, where `fit` finds them.
    method, times = method_of(config, name), _times(config, name)
    if name == "sliced" and any(folder.glob("step-*")):
        return format_1.sliced_params(folder, steps_of(config, name), times.astype(np.float32))
    if not isinstance(method, NetworkCorrector) or not (folder / "checkpoints").exists():
        missing()
    shaped, conditions = Examples(np.zeros((1, *shape), np.float32)), _as_conditions(classes)
    fixed: dict[str, Any] = {"count": 0, "max_cost": math.inf, "seed": 0, "name": name}
    flow = as_flow(missing)
    context = fit_context(flow, times, missing, shaped, conditions, folder=folder, **fixed)
    return method.fit(context)


def _inputs(run: Context, flow: str, name: str) -> dict[str, Any]:
    config, method, steps = run.config, method_of(run.config, name), steps_of(run.config, name)
    inputs = {"marginals": {side: marginal_inputs(run, flow, side, steps) for side in method.sides}}
    inputs |= in_use(labels=class_count(config, name, run.classes) and run.labels_digest())
    if name not in NETWORKS:
        return inputs | {"flow": flow} | asdict(method)
    loss = {key: config[name][key] for key in _CLASSIFIER_LOSS if key in config[name]}
    loss |= in_use(without=sorted(set(config[name].get("without", ()))))
    return inputs | training_inputs(config[name]) | {"loss": loss}


def _times(config: ConfigDict, name: str) -> np.ndarray:
    return np.array(base_spec(config).times)[list(steps_of(config, name))]


def _as_conditions(classes: int) -> Conditions:
    """A run's conditions are always the indices of its classes."""
    no_codes = np.zeros((max(classes, 1), 0), np.float32)
    return Conditions(np.arange(classes, dtype=np.int32), no_codes)
