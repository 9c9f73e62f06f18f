import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mmjax import load_data
from mmjax.data.batches import examples_at, shuffled
from mmjax.data.dataset import Dataset, Source, Subset
from mmjax.data.sources import read_source
from mmjax.data.splits import split_source
from mmjax.data.units import Units
from mmjax.experiment.features import pixel_features
from mmjax.experiment.metrics import ReferenceSet
from mmjax.metrics.distances import frechet_distance


def whole(array):
    return Subset.whole(Dataset(array))


@given(st.integers(1, 500), st.floats(0, 0.9))
def test_splits_partition_the_data_and_the_test_split_never_moves(count, fraction):
    source = Source(Dataset(np.arange(count)[:, None], np.arange(count)))
    splits = split_source(source, fraction)
    assert sorted(np.concatenate([split.indices for split in splits])) == list(range(count))
    np.testing.assert_array_equal(splits.test.indices, split_source(source).test.indices)
    examples, labels = splits.train.load()
    np.testing.assert_array_equal(examples[:, 0], labels)


def test_the_digits_splits_are_pinned():
    splits = [load_data("digits", split) for split in ("train", "validation", "test")]
    assert [len(split.examples) for split in splits] == [1222, 216, 359]
    assert splits[2].labels[:8].tolist() == [2, 8, 2, 6, 6, 7, 1, 9]


@given(st.integers(0, 2**32 - 1), st.integers(20, 40), st.integers(1, 90))
def test_each_epoch_is_a_new_permutation_whatever_the_batch_size(seed, size, batch):
    starts = range(0, 3 * size, batch)
    stream = np.concatenate([shuffled(seed, size, start, start + batch) for start in starts])
    np.testing.assert_array_equal(stream, shuffled(seed, size, 0, len(stream)))
    epochs = stream[: 3 * size].reshape(3, size)
    assert (np.sort(epochs) == np.arange(size)).all()
    assert len(np.unique(epochs, axis=0)) == 3


def test_an_epoch_with_flips_holds_each_image_both_ways():
    images = np.arange(5 * 6, dtype=np.uint8).reshape(5, 2, 3, 1)
    units = Units.fit(whole(images), standardise=True)
    epoch = units.decode(examples_at(whole(images), units, True, 0, 0, 10))
    both = np.concatenate([images, images[:, :, ::-1]])
    np.testing.assert_array_equal(np.unique(epoch, axis=0), np.unique(both, axis=0))


def test_every_grey_level_survives_the_flows_space_and_overshoots_clip():
    images = np.arange(256, dtype=np.uint8).reshape(1, 16, 16, 1)
    units = Units.fit(whole(images), standardise=True)
    x = units.encode(images)
    assert (x.dtype, x.min(), x.max()) == (np.float32, -1, 1)
    np.testing.assert_array_equal(units.decode(x), images, strict=True)
    assert units.decode(np.array([-1.2, 1.2])).tolist() == [0, 255]


def test_rows_are_standardised_and_come_back_in_their_units():
    rows = np.random.default_rng(0).normal([5000, 0, 7], [100, 1e-3, 0], (500, 3)).astype("f4")
    units = Units.fit(whole(rows), standardise=True)
    x = units.encode(rows)
    np.testing.assert_allclose([x.mean(0), x.std(0)], [[0, 0, 0], [1, 1, 0]], atol=1e-4)
    np.testing.assert_allclose(units.decode(x + np.float32([0, 0, 3])), rows, rtol=1e-5, atol=1e-9)


def test_a_large_npy_file_is_split_checked_and_measured_without_loading_it(tmp_path, monkeypatch):
    monkeypatch.setattr("mmjax.data.dataset._BATCH_BYTES", 2**20)
    rows = np.random.default_rng(0).normal(size=(100_000, 64)).astype(np.float32)
    np.save(tmp_path / "rows.npy", rows)
    tracemalloc.start()
    splits = split_source(read_source(tmp_path / "rows.npy"))
    splits.train.digest()
    features = pixel_features(Units.fit(splits.train, True))
    summarise = ReferenceSet(splits.train, features).summarise
    fd = frechet_distance(summarise(splits.train).gaussian, summarise(splits.test).gaussian)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0 < fd < 0.3
    assert peak < rows.nbytes / 2
