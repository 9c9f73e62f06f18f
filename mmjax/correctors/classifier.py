"""The robust classifier corrector.

c(t, x) is the probability that x comes from the backward marginal and not the forward one. The
displacement is the gradient of log c with respect to x.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from mmjax.correctors.network import NetworkCorrector, length
from mmjax.errors import UserError
from mmjax.fields import Batch, BatchTimes, Classes, Field, Scalar, Time, per_example
from mmjax.flows.flow import Flow
from mmjax.nets import build_network
from mmjax.nets.classifier import Classifier

type PerExample = Float[Array, " batch"]
type Logits = Callable[..., PerExample]

# The terms that make it robust. The third, cross-entropy, is always there.
ROBUST_TERMS = ("adversarial", "alignment")


def classifier_loss(
    logits: Logits,
    key: PRNGKeyArray,
    t: BatchTimes,
    backward: Batch,
    forward: Batch,
    *classes: Classes,
    **settings: Any,
) -> dict[str, Scalar]:
    """`robust_loss` for one logit. A conditional one is given the classes of both marginals."""
    is_backward = jnp.arange(2 * len(t)) < len(t)
    both_classes = [jnp.concatenate(classes)] if classes else []

    def losses(t: BatchTimes, both: Batch) -> PerExample:
        return optax.sigmoid_binary_cross_entropy(logits(t, both, *both_classes), is_backward)

    def log_odds(t: BatchTimes, x: Batch) -> PerExample:
        return logits(t, x, *classes[:1])

    return robust_loss(losses, log_odds, key, t, backward, forward, **settings)


def robust_loss(
    losses: Logits,
    log_odds: Logits,
    key: PRNGKeyArray,
    t: BatchTimes,
    backward: Batch,
    forward: Batch,
    *,
    sigma: float,
    pgd_radius: float,
    pgd_steps: int,
    input_noise: float = 0.0,
    clip_final: bool = False,
    without: Collection[str] = (),
) -> dict[str, Scalar]:
    """Returns the terms of the loss, less any of ROBUST_TERMS. They are summed with weight 1.

    `losses` gives the cross-entropies of backward samples followed by forward ones, and `log_odds`
    those of the backward samples' true label.

    `input_noise` blurs both marginals alike. On a small data set, the classifier would otherwise
    memorise the examples, and its gradient would say nothing about the rest. `clip_final`
    clips forward samples at t = 1 to [-1, 1], as saving them will, so that the classifier doesn't
    rely on overshoots that users never see.
    """
    if clip_final:
        forward = jnp.where(per_example(t, forward) == 1, forward.clip(-1, 1), forward)
    noise_key, alignment_key = jax.random.split(key)
    noise = input_noise * jax.random.normal(noise_key, backward.shape)
    both_times, both = jnp.concatenate([t, t]), jnp.concatenate([backward + noise, forward + noise])

    def cross_entropy(x: Batch) -> Scalar:
        return losses(both_times, x).sum() / len(t)

    terms = {"cross_entropy": cross_entropy(both)}
    if "adversarial" not in without:
        terms["adversarial"] = cross_entropy(attack(cross_entropy, both, pgd_radius, pgd_steps))
    if "alignment" not in without:
        terms["alignment"] = alignment_loss(log_odds, alignment_key, t, backward, sigma)
    return terms


def attack(loss: Callable[[Batch], Scalar], x: Batch, radius: float, steps: int) -> Batch:
    """Raises `loss` by projected gradient ascent, moving each example by at most `radius`.

    The radius is a root mean square over coordinates, so one value suits any image size.
    """
    step_size = 1.5 * radius / max(steps, 1)
    shift = jnp.zeros_like(x)
    # Unrolled: on a CPU, a convolution's gradient is many times slower inside a scan.
    for _ in range(steps):
        gradient = jax.lax.stop_gradient(jax.grad(loss)(x + shift))
        shift += step_size * gradient / _rms(gradient)
        shift *= jnp.minimum(1, radius / _rms(shift))
    return x + shift


def alignment_loss(
    logits: Logits, key: PRNGKeyArray, t: BatchTimes, backward: Batch, sigma: float
) -> Scalar:
    """1 - cos(∇ₓc(x + s·ε), -ε) for s ~ U(0, sigma): the gradient should point back at x."""
    noise_key, scale_key = jax.random.split(key)
    noise = jax.random.normal(noise_key, backward.shape)
    scale = per_example(jax.random.uniform(scale_key, t.shape, maxval=sigma), backward)
    # The logit's gradient has the direction of c's, and does not vanish where c saturates.
    gradient = jax.grad(lambda x: logits(t, x).sum())(backward + scale * noise)
    # A bare cosine pulls harder the smaller the gradient is, and holds a young classifier at
    # chance. So a gradient that is shorter than about 1 counts in proportion to its length.
    softened = gradient / _rms(gradient, floor=backward[0].size ** -0.5)
    return 1 + jnp.mean(softened * noise / _rms(noise))


def classifier_displacement(logits: Logits, t: Time, x: Batch, *cond: Classes) -> Batch:
    return jax.grad(lambda x: jax.nn.log_sigmoid(logits(t, x, *cond)).sum())(x)


def _rms(x: Batch, floor: float = 1e-12) -> Float[Array, "batch *ones"]:
    return jnp.sqrt(jnp.mean(x**2, axis=range(1, x.ndim), keepdims=True) + floor**2)


@dataclass(frozen=True, kw_only=True)
class ClassifierCorrector(NetworkCorrector):
    """The settings are those of `robust_loss`. Default lengths follow the marginals' spread."""

    sigma: float | None = None
    pgd_radius: float | None = None
    pgd_steps: int = 1
    input_noise: float | None = None
    clip_final: bool = False
    without: Sequence[str] = ()

    def network(self, trunk: Mapping[str, Any], classes: int) -> nn.Module:
        return Classifier(build_network(trunk, classes))

    def loss(self, scale: ArrayLike, network: Field, *arguments: Any) -> dict[str, Scalar]:
        return classifier_loss(network, *arguments, **self.loss_settings(scale))

    def displacement(self, scale: ArrayLike, network: Field, *arguments: Any) -> Batch:
        return classifier_displacement(network, *arguments)

    def nfe(self, flow: Flow) -> int:
        return 2

    def loss_settings(self, scale: ArrayLike, input_noise: float = 0.05) -> dict[str, Any]:
        return {
            "sigma": length(self.sigma, 0.05, scale),
            "pgd_radius": length(self.pgd_radius, 0.01, scale),
            "input_noise": length(self.input_noise, input_noise, scale),
            "pgd_steps": self.pgd_steps,
            "clip_final": self.clip_final,
            "without": self.without,
        }

    def __post_init__(self) -> None:
        if self.clip_final and self.standardise:
            raise UserError("clip_final clips to [-1, 1], so it needs standardise=False.")
