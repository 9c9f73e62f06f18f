"""Trains the feature classifier, with a fixed train config so that scores stay comparable."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial

import jax
import numpy as np
import optax
from jax.tree_util import Partial
from jaxtyping import Array, Int, PRNGKeyArray, Shaped

from mmjax.data.batches import shuffled
from mmjax.data.dataset import Subset
from mmjax.data.units import Units
from mmjax.errors import UserError
from mmjax.fields import Batch, Scalar
from mmjax.nets.classifier import FeatureClassifier
from mmjax.pretrained.extractors import Extractor
from mmjax.storage.cache import cached
from mmjax.storage.tensors import Tensors, digest
from mmjax.training.loop import take_steps
from mmjax.training.progress import progress_bar
from mmjax.training.step import TrainConfig, Trainer

TRAIN_CONFIG = TrainConfig(
    train_steps=2_000,
    batch_size=128,
    learning_rate=3e-3,
    warmup_steps=100,
    linear_decay=True,
    ema_decay=0.99,
)
_MAX_SIDE = 64


def feature_classifier(data: Subset) -> Extractor:
    """Returns the features of a classifier of `data`."""
    net, weights, _ = _trained(data)
    network = Partial(partial(net.apply, method="features"), weights)
    encode = Units.fit(data, standardise=False).encode
    return Extractor(network, encode, {"weights": digest(weights), "resize": "none"})


def predict_labels(data: Subset, images: Subset) -> Shaped[np.ndarray, " count"]:
    """Returns the label that the classifier of `data` gives each of `images`."""
    (net, weights, names), units = _trained(data), Units.fit(data, standardise=False)
    logits = (jax.jit(net.apply)(weights, units.encode(batch)) for batch in images.batches())
    return names[np.concatenate(list(logits)).argmax(axis=1)]


def _trained(data: Subset) -> tuple[FeatureClassifier, Tensors, Shaped[np.ndarray, " classes"]]:
    """Returns the network, its weights and the label of each class. The weights are cached."""
    labels, shape = data.dataset.labels, data.example_shape
    if labels is None or labels.ndim != 1 or len(np.unique(labels[data.indices])) < 2:
        raise UserError("they need images with class labels. Use dinov2 features.")
    if max(shape[:2]) > _MAX_SIDE:
        raise UserError(f"they are for images of side {_MAX_SIDE} or less. Use dinov2 features.")
    names, classes = np.unique(labels[data.indices], return_inverse=True)
    net, units = FeatureClassifier(len(names)), Units.fit(data, standardise=False)

    def batches(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        rows = shuffled(0, len(data), start, stop)
        return units.encode(data[rows]), classes[rows]

    def fit() -> Tensors:
        trainer = Trainer(net, (np.zeros((1, *shape), np.float32),), _loss, TRAIN_CONFIG, seed=0)
        with progress_bar("features", "steps", TRAIN_CONFIG.train_steps) as bar:
            for _, state, _ in take_steps(trainer, trainer.initial_state(), batches):
                weights = state.ema
                bar.update()
        return jax.device_get(weights)

    inputs = {"images": data.digest(), "classes": digest({"": classes})}
    return net, cached("classifiers", inputs | {"recipe": asdict(TRAIN_CONFIG)}, fit), names


def _loss(
    logits: Callable[[Batch], Array], key: PRNGKeyArray, x: Batch, classes: Int[Array, " batch"]
) -> dict[str, Scalar]:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits(x), classes)
    return {"cross_entropy": losses.mean()}
