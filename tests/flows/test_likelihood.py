import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm
from scipy.stats import multivariate_normal, norm

import mmjax
from mmjax.nets import blocks
from tests.helpers import MEAN, STD, gaussian_velocity

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
MIXING = np.float32([[0.3, 0.8, 0], [0.1, -0.5, 0.4], [0.6, 0, 0.2]])


def test_value_and_gradient_under_a_linear_flow_are_the_gaussians():
    def nats(a, x):
        return mmjax.log_likelihood(lambda t, x: a * x, x, steps=10).nats

    a, std = 0.7, np.exp(0.7)
    np.testing.assert_allclose(nats(a, X), norm(0, std).logpdf(X).sum(axis=1), rtol=1e-5)
    by_a, by_x = jax.grad(lambda a, x: nats(a, x).sum(), argnums=(0, 1))(a, X)
    np.testing.assert_allclose(by_x, -X / std**2, rtol=1e-4)
    assert by_a == pytest.approx(np.sum(X**2 / std**2 - 1), rel=1e-4)


def test_bits_per_dim_of_images_count_the_width_of_a_grey_level():
    images = MEAN + X.reshape(2, 2, 3, 1)
    found = mmjax.log_likelihood(gaussian_velocity, images, solver="dopri5", steps=1)
    level = norm(MEAN, STD).cdf(images + 1 / 255) - norm(MEAN, STD).cdf(images - 1 / 255)
    expected = -np.log2(level).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(found.bits_per_dim(2 / 255), expected, rtol=1e-3)
    np.testing.assert_allclose(found.x0, (images - MEAN) / STD, atol=1e-3)


def test_hutchinson_scatters_round_the_exact_trace():
    def nats(**options):
        return mmjax.log_likelihood(lambda t, x: x @ MIXING, X, steps=8, **options).nats

    exact = multivariate_normal(cov=expm(MIXING).T @ expm(MIXING)).logpdf(X)
    np.testing.assert_allclose(nats(), exact, rtol=1e-4)
    np.testing.assert_allclose(nats(trace="hutchinson", key=KEY, probes=4_000), exact, atol=0.06)
    assert np.abs(nats(trace="hutchinson", key=KEY) - exact).max() > 0.3
    with pytest.raises(mmjax.UserError, match="needs key="):
        nats(trace="hutchinson")


def with_only_a_backward_derivative(function):
    """Like cuDNN's attention: a `custom_vjp` whose gradient can't be mapped over cotangents."""

    @jax.custom_batching.custom_vmap
    def backward(inputs, cotangent):
        return jax.vjp(function, *inputs)[1](cotangent)

    @backward.def_vmap
    def refuse(*_):
        raise NotImplementedError("Only the cotangent is batched.")

    fused = jax.custom_vjp(function)
    fused.defvjp(lambda *inputs: (function(*inputs), inputs), lambda *both: backward(*both))
    return fused


@pytest.mark.parametrize("trace", ["exact", "hutchinson"])
def test_fused_attention_gives_the_likelihood_of_plain_attention(trace, monkeypatch):
    def nats():
        @jax.jit
        def velocity(t, x):
            return blocks.attend(*[x.astype(jnp.bfloat16)] * 3).astype(x.dtype)

        options = {"steps": 4, "solver": "euler", "trace": trace, "key": KEY}
        return mmjax.log_likelihood(velocity, x, **options).nats

    def cudnn(*parts, implementation):
        used.append(implementation)
        return fused(*parts)

    x, used = np.random.default_rng(0).normal(size=(2, 3, 1, 8)).astype(np.float32), []
    plain = nats()
    attention = jax.nn.dot_product_attention
    fused = with_only_a_backward_derivative(lambda *parts: attention(*parts))
    monkeypatch.setattr(blocks, "has_tensor_cores", lambda: True)
    monkeypatch.setattr(jax.nn, "dot_product_attention", cudnn)
    np.testing.assert_allclose(nats(), plain, rtol=0.01)
    assert set(used) == {"cudnn"}


def test_inversion_undoes_sampling_at_the_same_guidance_scale():
    def velocity(t, x, classes):
        return jnp.sin(x) + classes[:, None]

    options = {"steps": 10, "cond": np.arange(4)}
    guided = mmjax.classifier_free(velocity, 3.0)
    np.testing.assert_allclose(
        guided(0, X, np.arange(4)) - np.sin(X), [[2] * 3, [5] * 3, [8] * 3, [11] * 3], atol=1e-5
    )
    x1 = mmjax.sample(guided, X, **options)
    np.testing.assert_allclose(mmjax.invert(guided, x1, **options), X, atol=1e-3)
    assert np.abs(mmjax.invert(velocity, x1, **options) - X).min() > 0.3
