import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import polynomial_kernel

from mmjax.metrics import distances as statistics
from mmjax.metrics.distances import kernel_distance
from mmjax.metrics.neighbours import nearest, precision_and_recall

COUNTS, SEEDS = st.integers(4, 700), st.integers(0, 999)


def two_sets(seed, n, m, shift=0.3):
    random = np.random.default_rng(seed)
    return random.normal(shift, 1, (n, 5)), random.normal(0, 1, (m, 5))


@given(SEEDS, COUNTS, COUNTS)
def test_kid_is_the_unbiased_estimate_over_all_pairs(seed, n, m):
    x, y = two_sets(seed, n, m)
    within = [polynomial_kernel(z)[~np.eye(len(z), dtype=bool)].mean() for z in (x, y)]
    expected = sum(within) - 2 * polynomial_kernel(x, y).mean()
    assert kernel_distance(x, y)[0] == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize(("shift", "most"), [(0.5, 1.15), (0.0, 1.6)])
def test_kids_error_is_its_spread_over_repeats(shift, most):
    kids, errors = np.transpose([kernel_distance(*two_sets(s, 150, 90, shift)) for s in range(400)])
    assert 0.85 < np.sqrt(np.mean(errors**2)) / kids.std() < most
    assert shift or abs(kids.mean()) < 3 * kids.std() / 20


@given(SEEDS, COUNTS, COUNTS, st.sampled_from([0, 1e6]))
def test_precision_and_recall_match_brute_force(seed, n, m, offset):
    x, y = two_sets(seed, n, m, shift=1)

    def covered(points, by):
        return (cdist(points, by) <= np.sort(cdist(by, by))[:, 3]).any(axis=1).mean()

    assert precision_and_recall(x + offset, y + offset) == (covered(x, y), covered(y, x))


def test_a_collapsed_model_has_precision_but_no_recall():
    _, real = two_sets(0, 4, 200)
    precision, recall = precision_and_recall(real[:1].repeat(200, axis=0), real)
    assert (precision, recall) == (1, 1 / 200)


@given(SEEDS, COUNTS, st.integers(1, 40))
def test_the_nearest_example_does_not_depend_on_the_batches(seed, count, parts):
    x, y = two_sets(seed, 9, count)
    found, distances = nearest(x, np.array_split(y, min(parts, count))), cdist(x, y)
    np.testing.assert_array_equal(found.rows, distances.argmin(axis=1))
    np.testing.assert_allclose(found.ratio, np.divide(*np.sort(distances)[:, :2].T))


def test_noisy_copies_are_found_even_of_examples_that_repeat():
    random = np.random.default_rng(0)
    train, fresh = random.normal(size=(100, 64)), random.normal(size=(30, 64))
    samples = np.concatenate([train[:10] + 0.1 * fresh[:10], fresh])
    found = nearest(samples, [train, train[:5], train[:5]])
    assert (found.copies, list(found.rows[:10])) == (0.25, list(range(10)))


def test_statistics_count_every_row_and_keep_a_fair_few_whatever_the_batches(monkeypatch):
    monkeypatch.setattr(statistics, "MAX_KEPT", 40)
    rows = np.arange(103.0)[:, None]
    whole, parts = (statistics.summarise(np.array_split(rows, n), 103) for n in (1, 11))
    np.testing.assert_array_equal(whole.kept, parts.kept)
    assert (len(set(parts.kept.flat)), parts.gaussian.mean) == (40, pytest.approx(51))
    assert 35 < parts.kept[:15].mean() < 67
