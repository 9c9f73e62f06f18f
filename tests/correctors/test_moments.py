import tracemalloc

import jax
import numpy as np
import pytest
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter

from mmjax import UserError, moments

RANDOM = np.random.default_rng(0)
NOISE = RANDOM.standard_normal((1000, 3, 8, 12)).astype(np.float32)
SMOOTH = gaussian_filter(RANDOM.standard_normal((800, 3, 8, 12)), (0, 0, 0.5, 0.5))
IMAGES = SMOOTH * np.reshape([1, 2, 4], (3, 1, 1)) + np.linspace(-1, 2, 12)


def matched(x, target):
    return x + moments.displacement(moments.fit(x, target), x)


def test_images_get_the_targets_mean_and_spectrum():
    moved = matched(NOISE, IMAGES)
    assert np.abs(moved.mean(0) - IMAGES.mean(0)).mean() < 0.1
    before, after, wanted = (
        dctn(x, axes=(2, 3), norm="ortho").std(0) for x in (NOISE, moved, IMAGES)
    )
    assert (
        np.abs(np.log(after / wanted)).mean() < 0.1 < 0.5 < np.abs(np.log(before / wanted)).mean()
    )
    np.testing.assert_allclose(moved.var(0).mean((1, 2)), IMAGES.var(0).mean((1, 2)), rtol=2e-3)


def test_channels_last_images_get_the_same_map_also_in_jax():
    noise, images = (x.transpose(0, 2, 3, 1) for x in (NOISE, IMAGES))
    moved = noise + jax.jit(moments.displacement)(moments.fit(noise, images), noise)
    np.testing.assert_allclose(moved.transpose(0, 3, 1, 2), matched(NOISE, IMAGES), atol=1e-4)


def test_a_table_is_matched_by_column_and_may_have_constant_ones():
    x, target = RANDOM.standard_normal((2, 4000, 3))
    moved = matched(x * [1, 1, 0], target * [100, 0, 0] + [50, 7, 3])
    np.testing.assert_allclose(moved.std(0), [100 * target[:, 0].std(), 0, 0], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(moved.mean(0), [50, 7, 3], rtol=0.1)


def test_the_sampling_noise_of_the_means_is_not_copied_into_samples():
    x, target = NOISE[:32], NOISE[32:64]
    shift = moments.fit(x, target)["shift"]
    assert np.square(shift).mean() < np.square(x.mean(0) - target.mean(0)).mean() / 5


def test_memory_grows_no_faster_than_the_latent():
    def peak(side):
        x = RANDOM.standard_normal((2, 4, 16, side, side), np.float32)
        tracemalloc.start()
        moments.fit(*x)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(128) < 4.1 * peak(64)


@pytest.mark.parametrize("target", [IMAGES[:1], IMAGES[:, :2], IMAGES * np.nan])
def test_batches_without_moments_are_refused(target):
    with pytest.raises(UserError, match="Matching moments needs"):
        moments.fit(NOISE, target)
