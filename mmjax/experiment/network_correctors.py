"""The stage of the paper's correctors, which are trained networks."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import numpy as np
from jax.tree_util import Partial
from jaxtyping import PyTree
from ml_collections import ConfigDict

from mmjax.correctors.classifier import classifier_displacement, classifier_loss
from mmjax.correctors.flow import flow_displacement
from mmjax.correctors.guidance import guidance_displacement, guidance_loss
from mmjax.correctors.score import score_displacement, score_loss
from mmjax.experiment.context import Context, Trained
from mmjax.experiment.marginals import corrected_steps, marginal_inputs, marginals
from mmjax.experiment.networks import build_net, build_trainer, flow_loss, training_inputs
from mmjax.experiment.workdir import in_use, stage, stage_folder
from mmjax.fields import Field, field_arguments, precise
from mmjax.flows.couplings import couple
from mmjax.nets.classifier import Classifier
from mmjax.training.loop import Batches, steps_done, train, trained_weights
from mmjax.training.marginals import MarginalBatches
from mmjax.training.step import Loss

_BOTH = ("backward", "forward")


class Design(NamedTuple):
    """A corrector before training.

    Its loss takes `settings` as keywords, and what `batches` makes of the marginals in `sides`.
    Those in `labelled` come with their classes. `use` is as in `Trained`.
    """

    net: nn.Module
    loss: Loss
    settings: dict[str, Any]
    displacement: Field
    sides: tuple[str, ...] = _BOTH
    labelled: tuple[str, ...] = ()
    batches: Callable[..., Batches] = MarginalBatches
    use: str = ""

    def with_weights(self, weights: PyTree) -> Field:
        return Partial(precise(self.displacement), Partial(self.net.apply, weights))


def _score(section: ConfigDict, classes: int) -> Design:
    settings, sides = {"sigma": section.sigma}, ("backward",)
    net, displacement = build_net(section, classes), partial(score_displacement, **settings)
    return Design(net, score_loss, settings, displacement, sides, sides if classes else ())


def _classifier(section: ConfigDict, classes: int) -> Design:
    net, labelled = Classifier(build_net(section, classes)), _BOTH if classes else ()
    return Design(net, classifier_loss, _robust(section), classifier_displacement, _BOTH, labelled)


def _guidance(section: ConfigDict, classes: int) -> Design:
    net = Classifier(build_net(section), outputs=classes)
    return Design(net, guidance_loss, _robust(section), guidance_displacement, _BOTH, ("backward",))


def _flow(section: ConfigDict, classes: int) -> Design:
    displacement, use = partial(flow_displacement, steps=section.steps), f" in {section.steps}"
    return Design(build_net(section), flow_loss, {}, displacement, batches=_pairs, use=use)


def _robust(section: ConfigDict) -> dict[str, Any]:
    keys = ("sigma", "pgd_radius", "pgd_steps", "input_noise", "clip_final")
    return {key: section[key] for key in keys} | in_use(without=sorted(set(section.without)))


def _pairs(*arguments: Any) -> Batches:
    stream = MarginalBatches(*arguments)

    def batches(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        _, backward, forward = stream(start, stop)
        return couple(np.random.default_rng([stream.seed, start]), forward, backward), backward

    return batches


_DESIGNS = {
    "score": _score,
    "classifier": _classifier,
    "guidance": _guidance,
    "flow_corrector": _flow,
}


def network_needs(run: Context, flow: str, name: str, classes: int) -> tuple[str, ...]:
    """A finished corrector needs no marginals, which users may have deleted for their size."""
    folder = stage_folder(run.workdir, name, _inputs(run, flow, name, classes))
    finished = steps_done(folder) == run.config[name].train_steps
    return () if finished else _DESIGNS[name](run.config[name], classes).sides


def fit_network(run: Context, flow: Trained, name: str, classes: int) -> Trained:
    section, design = run.config[name], _DESIGNS[name](run.config[name], classes)
    folder = stage(run.workdir, name, _inputs(run, flow.name, name, classes))
    sides = [
        marginals(run, flow, side, corrected_steps(run.config, name), side in design.labelled)
        for side in network_needs(run, flow.name, name, classes)
    ]
    loss = precise(partial(design.loss, **design.settings))
    weights = train(
        build_trainer(section, design.net, run.units.shape, loss, run.seed(name)),
        design.batches(sides, run.seed(f"{name} data")),
        directory=folder,
        name=name,
    )
    return Trained(design.with_weights(weights), folder, name, design.use)


def _inputs(run: Context, flow: str, name: str, classes: int) -> dict[str, Any]:
    design, steps = _DESIGNS[name](run.config[name], classes), corrected_steps(run.config, name)
    sides = {side: marginal_inputs(run, flow, side, steps) for side in design.sides}
    inputs = training_inputs(run.config[name]) | {"loss": design.settings, "marginals": sides}
    return inputs | in_use(labels=classes and run.labels_digest())


def corrector_net(config: ConfigDict, name: str, classes: int) -> nn.Module:
    return _DESIGNS[name](config[name], classes).net


def load_network(
    config: ConfigDict, name: str, classes: int, shape: tuple[int, ...], folder: Path
) -> Field:
    design = _DESIGNS[name](config[name], classes)
    return design.with_weights(trained_weights(design.net, field_arguments(shape), folder))


def load_classifier_features(
    config: ConfigDict, classes: int, shape: tuple[int, ...], folder: Path
) -> Callable[..., Any]:
    """Returns the classifier corrector's last hidden layer, as a function of `(t, x)`."""
    net = _classifier(config.classifier, classes).net
    weights = trained_weights(net, field_arguments(shape), folder)
    return Partial(partial(net.apply, method="features"), weights)
