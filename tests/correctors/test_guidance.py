import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mmjax.correctors.classifier import classifier_loss
from mmjax.correctors.guidance import guidance_displacement, guidance_loss

WEIGHTS = np.float32([[2, -1, 0], [0, 1, -3]])
BACKWARD, FORWARD = np.random.default_rng(0).normal(size=(2, 6, 2)).astype(np.float32)
BATCH = jax.random.key(0), np.zeros(6, np.float32), BACKWARD, FORWARD
SETTINGS = {"sigma": 0.1, "pgd_radius": 0.1, "pgd_steps": 1}


def test_the_displacement_is_that_of_softmax_regression_with_a_class_for_forward_samples():
    classes = np.arange(6) % 3
    odds = np.exp(BACKWARD @ WEIGHTS)
    expected = WEIGHTS.T[classes] - odds / (1 + odds.sum(axis=1, keepdims=True)) @ WEIGHTS.T
    moves = guidance_displacement(lambda t, x: x @ WEIGHTS, 0.5, BACKWARD, classes)
    np.testing.assert_allclose(moves, expected, atol=1e-5)


def test_with_one_class_its_loss_is_the_classifiers():
    guided = guidance_loss(lambda t, x: x @ WEIGHTS[:, 1:2], *BATCH, jnp.zeros(6, int), **SETTINGS)
    plain = classifier_loss(lambda t, x: x @ WEIGHTS[:, 1], *BATCH, **SETTINGS)
    np.testing.assert_allclose([guided[term] for term in plain], list(plain.values()), rtol=1e-5)


@pytest.mark.parametrize("term", ["adversarial", "alignment"])
def test_an_ablation_leaves_the_other_terms_as_they_are(term):
    whole, part = (
        classifier_loss(lambda t, x: x @ WEIGHTS[:, 1], *BATCH, **SETTINGS, without=without)
        for without in ([], [term])
    )
    assert part | {term: whole[term]} == whole != part


def test_a_conditional_classifier_sees_each_sample_with_its_own_class():
    def logits(t, x, classes):
        return 30.0 * classes + 0 * x[:, 0]

    terms = classifier_loss(logits, *BATCH, jnp.ones(6, int), -jnp.ones(6, int), **SETTINGS)
    assert terms["cross_entropy"] == pytest.approx(0, abs=1e-6)
