"""Class guidance of an unconditional flow: the robust classifier, with the backward classes apart.

Its network has a logit for each class of backward samples, against 0 for a forward sample. The
displacement is the gradient of the asked class's log-probability.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mmjax.correctors.classifier import (
    ClassifierCorrector,
    PerExample,
    classifier_displacement,
    robust_loss,
)
from mmjax.fields import Batch, BatchTimes, Classes, Field, Scalar, Time
from mmjax.nets import build_network
from mmjax.nets.classifier import Classifier

type ClassLogits = Callable[[Time | BatchTimes, Batch], Float[Array, "batch classes"]]


def guidance_loss(
    logits: ClassLogits,
    key: PRNGKeyArray,
    t: BatchTimes,
    backward: Batch,
    forward: Batch,
    classes: Classes,
    **settings: Any,
) -> dict[str, Scalar]:
    """`robust_loss` over the backward samples' `classes`, and one more for all forward samples."""
    labels = jnp.concatenate([classes + 1, jnp.zeros_like(classes)])

    def losses(t: BatchTimes, both: Batch) -> PerExample:
        return optax.softmax_cross_entropy_with_integer_labels(_padded(logits(t, both)), labels)

    log_odds = partial(_log_odds, logits, classes=classes)
    return robust_loss(losses, log_odds, key, t, backward, forward, **settings)


def guidance_displacement(logits: ClassLogits, t: Time, x: Batch, classes: Classes) -> Batch:
    return classifier_displacement(partial(_log_odds, logits), t, x, classes)


def _log_odds(logits: ClassLogits, t: Time | BatchTimes, x: Batch, classes: Classes) -> PerExample:
    every = _padded(logits(t, x))
    asked = jax.nn.one_hot(classes + 1, every.shape[1], dtype=bool)
    return every.sum(axis=1, where=asked) - jax.nn.logsumexp(every, axis=1, where=~asked)


def _padded(logits: Float[Array, "batch classes"]) -> Float[Array, "batch classes+1"]:
    return jnp.pad(logits, [(0, 0), (1, 0)])


@dataclass(frozen=True, kw_only=True)
class ClassGuidance(ClassifierCorrector):
    """More input noise is the default, so that the gradient reaches deep into other classes."""

    adds_classes: ClassVar[bool] = True

    def network(self, trunk: Mapping[str, Any], classes: int) -> nn.Module:
        return Classifier(build_network(trunk), outputs=classes)

    def loss(self, scale: ArrayLike, network: Field, *arguments: Any) -> dict[str, Scalar]:
        *others, _forward_classes = arguments
        return guidance_loss(network, *others, **self.loss_settings(scale, input_noise=0.6))

    def displacement(self, scale: ArrayLike, network: Field, *arguments: Any) -> Batch:
        return guidance_displacement(network, *arguments)
