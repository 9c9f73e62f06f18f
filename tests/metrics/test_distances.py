import tracemalloc

import numpy as np
import ot
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from mmjax.metrics.distances import (
    fit_gaussian,
    frechet_distance,
    random_directions,
    sliced_wasserstein,
    sorted_projections,
)


def rows(seed, count, size):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, size)) @ rng.normal(size=(size, size)) + rng.normal(size=size)


def fd(a, b):
    return frechet_distance(fit_gaussian([a]), fit_gaussian([b]))


@given(st.integers(1, 110), st.sampled_from([1, 5, 200]))
def test_all_103_rows_count_whatever_the_batch_size(batch, size):
    x = (rows(0, 103, size) + 1000).astype(np.float32)
    mean, factor = fit_gaussian(x[start : start + batch] for start in range(0, 103, batch))
    assert factor.dtype == np.float64
    np.testing.assert_allclose(mean, x.mean(0, dtype=float))
    np.testing.assert_allclose(factor.T @ factor, np.cov(x.T), atol=1e-8)


def test_the_distance_matches_the_textbook_formula():
    a, b = rows(1, 300, 6), rows(2, 200, 6)
    cov_a, cov_b = np.cov(a.T), np.cov(b.T)
    spread = np.trace(cov_a + cov_b - 2 * scipy.linalg.sqrtm(cov_a @ cov_b).real)
    assert fd(a, b) == pytest.approx(np.sum((a.mean(0) - b.mean(0)) ** 2) + spread, rel=1e-9)


def test_fewer_samples_than_features_still_give_the_closed_form():
    a = rows(3, 5, 300)
    a -= a.mean(0)
    assert fd(a, 3 * a + 2) == pytest.approx(300 * 2**2 + 4 * a.var(0, ddof=1).sum(), rel=1e-9)
    assert 0 <= fd(a, a) < 1e-8


def test_statistics_stream():
    tracemalloc.start()
    fit_gaussian(rows(seed, 500, 20) for seed in range(200))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * 500 * 20 * 8 / 10


@given(st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_the_sliced_distance_matches_pot(n, m, ties):
    a, b, directions = rows(4, n, 3), rows(5, m, 3), random_directions(3, 16)
    a = a.round() if ties else a
    ours = sliced_wasserstein(*(sorted_projections(x, directions) for x in (a, b)))
    assert ours == pytest.approx(ot.sliced_wasserstein_distance(a, b, projections=directions.T))
