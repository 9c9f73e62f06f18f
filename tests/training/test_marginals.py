import numpy as np
import pytest

from mmjax import Sampler
from mmjax.storage.marginal_store import MarginalStore
from mmjax.training.batching import DivergenceError
from mmjax.training.marginals import MarginalBatches, Marginals, fill_store
from tests.helpers import Counted, gaussian_path, gaussian_velocity

NOISE = np.random.default_rng(0).normal(size=(2_100, 1)).astype(np.float32)
GRID = np.linspace(0, 1, 11)


def fill(folder, origins, steps, backwards, velocity=gaussian_velocity):
    store = MarginalStore(folder, (len(steps), *NOISE.shape))
    sampler = Sampler(velocity, (1,), GRID, "rk4")

    def ends(start, stop):
        return origins(start, stop), None

    fill_store(store, sampler, ends, steps, backwards=backwards, batch_size=600)
    return store


@pytest.mark.parametrize("backwards", [False, True])
def test_a_store_is_filled_a_chunk_at_a_time_and_resumes(tmp_path, backwards):
    asked = []

    def origins(start, stop):
        asked.append((start, stop))
        if len(asked) == 2:
            raise KeyboardInterrupt
        return gaussian_path(float(backwards), NOISE[start:stop])

    with pytest.raises(KeyboardInterrupt):
        fill(tmp_path, origins, (0, 4, 10), backwards)
    store = fill(tmp_path, origins, (0, 4, 10), backwards)
    assert asked == [(0, 1024), (1024, 2048), (1024, 2048), (2048, 2100)]
    for index, t in enumerate([0, 0.4, 1]):
        states = store.read(np.full(len(NOISE), index), np.arange(len(NOISE)))
        np.testing.assert_allclose(states, gaussian_path(t, NOISE), atol=2e-4)


@pytest.mark.parametrize(("steps", "times"), [((10,), set()), ((9,), {0.9, 0.95, 1})])
def test_a_solve_goes_no_further_than_it_must(tmp_path, steps, times):
    flow = Counted(gaussian_velocity)
    fill(tmp_path, lambda start, stop: NOISE[start:stop], steps, True, flow)
    assert {round(t, 4) for t in flow.times} == times


def test_a_diverging_solve_stores_nothing(tmp_path):
    with pytest.raises(DivergenceError):
        fill(tmp_path, lambda a, b: NOISE[a:b], (10,), False, lambda t, x: 1e6 * x**3)
    assert MarginalStore(tmp_path, (1, *NOISE.shape)).filled == 0


def test_batches_pair_both_stores_at_one_time_and_cover_an_epoch(tmp_path):
    stores = [MarginalStore(tmp_path / str(paths), (2, paths, 2)) for paths in (5, 7)]
    for store in stores:
        store.append(np.stack(np.indices((2, store.paths), np.float32), axis=-1))
    sides = [
        Marginals(s, np.array([0.5, 1]), np.arange(2), cond=np.arange(s.paths)) for s in stores
    ]
    t, backward, forward, *classes = MarginalBatches(sides, seed=0)(0, 10)
    np.testing.assert_array_equal(classes, [backward[:, 1], forward[:, 1]])
    np.testing.assert_array_equal([backward[:, 0], forward[:, 0]], [2 * t - 1] * 2)
    assert len(np.unique(backward, axis=0)) == 10
    assert set(forward[:, 1]) == set(range(7))


def test_interpolated_marginals_lie_on_the_line_between_the_ends(tmp_path):
    store = fill(tmp_path, lambda a, b: NOISE[a:b], (0, 4, 10), False)
    paths = np.arange(len(NOISE))
    marginals = Marginals(store, GRID, np.array([0, 2]), interpolated=True)
    t = GRID[paths % 11, None]
    expected = (1 - t) * NOISE + t * gaussian_path(1, NOISE)
    np.testing.assert_allclose(marginals.read(paths % 11, paths), expected, atol=2e-4)
