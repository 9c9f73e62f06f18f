import jax
import numpy as np
import pytest
import torch
from torchcfm import conditional_flow_matching as cfm

import mmjax
from tests.peers.torch_helpers import noise

X0, X1 = noise(2, 32, 3, 4)
MATCHERS = {
    "linear": cfm.ConditionalFlowMatcher,
    "target": cfm.TargetConditionalFlowMatcher,
    "variance_preserving": cfm.VariancePreservingConditionalFlowMatcher,
    "schrodinger_bridge": cfm.SchrodingerBridgeConditionalFlowMatcher,
}


def theirs(path, sigma, t, epsilon):
    """Its target path draws the noise that is x0 to us."""
    matcher = MATCHERS[path](sigma=sigma)
    x0, x1, t, epsilon = (torch.tensor(np.array(a)) for a in (X0, X1, t, epsilon))
    x = matcher.sample_xt(x0, x1, t, x0 if path == "target" else epsilon)
    return x, matcher.compute_conditional_flow(x0, x1, t, x)


@pytest.mark.parametrize("sigma", [0.01, 0.7])
@pytest.mark.parametrize("path", MATCHERS)
def test_points_velocities_and_losses_agree(path, sigma):
    key = jax.random.key(0)
    t, epsilon = (
        jax.random.uniform(key, (32,)),
        jax.random.normal(jax.random.fold_in(key, 1), X0.shape),
    )
    x, velocity = theirs(path, sigma, t, epsilon)
    ours = mmjax.interpolate(X0, X1, t, path=path, sigma=sigma, noise=epsilon)
    np.testing.assert_allclose(ours, [x, velocity], atol=1e-4)

    def network(t, x):
        return x * x - t[:, None, None]

    loss = mmjax.flow_matching_loss(network, key, X0, X1, path=path, sigma=sigma)
    expected = torch.mean((network(torch.tensor(np.array(t)), x) - velocity) ** 2)
    assert float(loss) == pytest.approx(float(expected), rel=1e-5)


def test_exact_pairs_are_those_of_its_plan():
    plan = cfm.OTPlanSampler(method="exact").get_map(torch.tensor(X0), torch.tensor(X1))
    paired = mmjax.couple(np.random.default_rng(0), X0, X1)
    np.testing.assert_array_equal(paired, X0[plan.argmax(axis=0)])


def test_the_bridges_pairs_are_drawn_from_its_entropic_plan():
    x0, x1, sigma, rng = X0[:4, 0], X1[:4, 0], 1.0, np.random.default_rng(0)
    matcher = cfm.SchrodingerBridgeConditionalFlowMatcher(sigma, ot_method="sinkhorn")
    plan = matcher.ot_sampler.get_map(torch.tensor(x0), torch.tensor(x1))
    options = {"coupling": "sinkhorn", "epsilon": 2 * sigma**2, "relative": False}
    draws = np.array([mmjax.couple(rng, x0, x1, **options)[:, 0] for _ in range(2_000)])
    shares = (draws[:, None] == x0[:, :1]).mean(axis=0)
    np.testing.assert_allclose(shares, 4 * plan, atol=0.04)
