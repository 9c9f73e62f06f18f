"""The stage of the paper's correctors, which are trained networks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree
from ml_collections import ConfigDict

from mmjax.correctors.classifier import classifier_displacement, classifier_loss
from mmjax.correctors.score import score_displacement, score_loss
from mmjax.experiment.candidates import base_candidate
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.marginals import corrected_steps, marginal_inputs, marginals
from mmjax.experiment.networks import build_net, build_recipe, training_inputs
from mmjax.experiment.workdir import stage
from mmjax.fields import Field, field_arguments
from mmjax.fitting.marginals import MarginalBatches
from mmjax.fitting.training import Loss, steps_done, train, trained_weights
from mmjax.nets.classifier import Classifier


class Design(NamedTuple):
    """A corrector before training.

    Its loss takes the marginals named in `sides`, in order, and `settings` as keywords.
    """

    net: nn.Module
    loss: Loss
    settings: dict[str, Any]
    sides: tuple[str, ...]
    displacement: Field

    def with_weights(self, weights: PyTree) -> Field:
        return Partial(_precise(self.displacement), Partial(self.net.apply, weights))


def _score(section: ConfigDict) -> Design:
    settings = {"sigma": section.sigma}
    displacement = partial(score_displacement, **settings)
    return Design(build_net(section), score_loss, settings, ("backward",), displacement)


def _classifier(section: ConfigDict) -> Design:
    keys = ("sigma", "pgd_radius", "pgd_steps", "input_noise", "clip_final")
    net, settings = Classifier(build_net(section)), {key: section[key] for key in keys}
    sides = ("backward", "forward")
    return Design(net, classifier_loss, settings, sides, classifier_displacement)


_DESIGNS = {"score": _score, "classifier": _classifier}


def _precise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps a TPU from multiplying in bfloat16, whose steps are as large as a small sigma."""

    def precise(*arguments: Any) -> Any:
        with jax.default_matmul_precision("high"):
            return function(*arguments)

    return precise


def fit_network(run: Context, flow: Trained, name: str) -> Trained:
    section, design = run.config[name], _DESIGNS[name](run.config[name])
    steps = corrected_steps(run.config, name)
    inputs = training_inputs(section) | {
        "loss": design.settings,
        "marginals": {side: marginal_inputs(run, flow, side, steps) for side in design.sides},
    }
    folder = stage(run.workdir, name, inputs)
    # A finished corrector needs no marginals, which users may have deleted for their size.
    sides = () if steps_done(folder) == section.train_steps else design.sides
    stores = [marginals(run, flow, side, steps) for side in sides]
    grid = base_candidate(run.config).sampler(flow.field, run.units.shape).grid
    times = np.asarray(grid)[list(steps)]
    weights = train(
        design.net,
        field_arguments(run.units.shape),
        _precise(partial(design.loss, **design.settings)),
        MarginalBatches(stores, times, run.seed(f"{name} data")),
        build_recipe(section),
        seed=run.seed(name),
        directory=folder,
        name=name,
    )
    return Trained(design.with_weights(weights), folder, name)


def load_network(config: ConfigDict, name: str, shape: tuple[int, ...], folder: Path) -> Field:
    design = _DESIGNS[name](config[name])
    return design.with_weights(trained_weights(design.net, field_arguments(shape), folder))
