import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmjax import Sampler, UserError
from mmjax.sampling.source import SourceDistribution

POINTS = np.arange(7, dtype=np.float32)[:, None]
SAMPLER = Sampler(
    lambda t, x, cond: cond["shift"],
    (1,),
    np.linspace(0, 1, 2),
    "euler",
    source=SourceDistribution(POINTS, {"shift": 10 * POINTS}),
)


@given(st.integers(0, 2**31))
def test_each_point_starts_one_sample_with_its_own_condition_in_any_batch(seed):
    key = jax.random.key(seed)
    samples = SAMPLER(key, 7)
    np.testing.assert_array_equal(np.sort(samples, axis=0), 11 * POINTS)
    np.testing.assert_array_equal(SAMPLER.draw(key, np.arange(4, 7)), samples[4:])


def test_given_conditions_replace_the_drawn_ones_and_given_points_need_them():
    samples = SAMPLER(jax.random.key(0), 7, cond={"shift": 0 * POINTS})
    np.testing.assert_array_equal(np.sort(samples, axis=0), POINTS)
    np.testing.assert_array_equal(SAMPLER.invert(POINTS, cond={"shift": POINTS}), 0 * POINTS)
    with pytest.raises(UserError, match="need their cond="):
        SAMPLER.from_noise(POINTS)
