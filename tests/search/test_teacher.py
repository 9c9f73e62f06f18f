"""Without data, the target is the flow's own samples: N(MEAN, STD²), which few steps shrink."""

import jax
import numpy as np
import pytest

import mmjax
from mmjax import UserError
from mmjax.search.improve import default_count
from mmjax.search.teacher import teacher_samples
from tests.helpers import MEAN, STD, gaussian_velocity

KEY, FRESH = jax.random.split(jax.random.key(0))
FLOW = mmjax.Flow(gaussian_velocity, shape=(2,), flops=1e8)
SIZES = {"budget": 4, "count": 1_000, "batch_size": 500, "seed": 0, "workdir": None}


def test_few_steps_are_corrected_to_the_spread_of_many():
    options = {"key": KEY, "budget": 3, "count": 2_000, "solvers": ["euler"], "batch_size": 500}
    sampler = mmjax.improve(FLOW, correctors=["moments"], **options)
    plain = mmjax.Sampler(FLOW, (2,), np.linspace(0, 1, 4), "euler")
    assert plain(FRESH, 2_000).std() < 0.7 * STD
    x = sampler(FRESH, 2_000)
    assert (x.mean(), x.std()) == pytest.approx((MEAN, STD), abs=0.04)
    # Moments cost under 0.001 NFE here, which takes no step from the budget.
    assert (sampler.steps, sampler.cost) == (3, 3)


def test_each_sample_has_its_own_condition_and_a_workdir_keeps_the_samples(tmp_path):
    flow = mmjax.Flow(lambda t, x, shift: gaussian_velocity(t, x - t * shift) + shift)
    shifts, sizes = np.float32([[-10], [10]]), SIZES | {"workdir": tmp_path}
    x, cond = teacher_samples(flow, (2,), shifts, None, **sizes)
    assert np.mean(cond > 0) == 0.5
    assert ((x - cond).mean(), (x - cond).std()) == pytest.approx((MEAN, STD), abs=0.04)
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("states/**/*")}
    np.testing.assert_array_equal(teacher_samples(flow, (2,), shifts, None, **sizes).x, x)
    assert kept
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_what_is_missing_without_data_is_named():
    with pytest.raises(UserError, match="Give data, or the shape"):
        mmjax.improve(gaussian_velocity, key=KEY, budget=4)
    with pytest.raises(UserError, match="count must be 107 or more"):
        mmjax.improve(FLOW, key=KEY, budget=4, count=64)
    with pytest.raises(UserError, match="one number of rows"):
        teacher_samples(FLOW, (2,), np.zeros(3), np.zeros((5, 2)), **SIZES)


def test_large_examples_get_a_smaller_default_count():
    assert default_count(FLOW, (2,)) == 20_000
    assert default_count(FLOW, (16, 128, 128)) * 16 * 128 * 128 * 4 <= 2**30
