import logging
import sys

import equinox as eqx
import jax
import numpy as np
import pytest

import mmjax
from mmjax import UserError, swf
from mmjax.metrics.distances import distances, summarise
from mmjax.sliced import directions
from mmjax.sliced import stage as stages
from mmjax.swf import fitting as sliced

KEY = jax.random.key(0)
SMALL = {"particles": 2_000, "directions": 6_000, "knots": 8}
NAMES = np.array(["dark", "light"])
# The left half and one more pixel.
KNOWN = np.arange(60).reshape(6, 10) % 10 < 5
KNOWN[2, 7] = True


def flat_images(seed, count=2_000):
    """Each has one brightness, which its class decides up to 0.2."""
    random = np.random.default_rng(seed)
    classes = random.integers(0, 2, count)
    brightness = classes - 0.5 + random.uniform(-0.2, 0.2, count)
    images = brightness[:, None, None, None] + random.normal(0, 0.02, (count, 6, 10, 1))
    return images.astype(np.float32), NAMES[classes]


def fit_both(**options):
    images, labels = flat_images(0)
    return swf.fit(images, key=KEY, labels=labels, mask=KNOWN, **SMALL | options)


@pytest.fixture(scope="module")
def both():
    return fit_both()


def test_new_rows_match_the_data_in_its_own_units_and_constant_columns_stay():
    moons = mmjax.load_data("moons").examples
    units = np.float32([1e4, 1e-3])
    rows = np.c_[moons[:5_000] * units + [5e4, 0], np.full(5_000, 7)].astype(np.float32)
    samples = np.asarray(swf.fit(rows, key=KEY, particles=8_000).sample(KEY, 2_000))
    assert (samples[:, 2] == 7).all()
    plane = (samples[:, :2] - [5e4, 0]) / units
    found = distances(summarise([plane], 2_000), summarise([moons[-2_000:]], 2_000))
    assert found["swd"] < 0.08
    assert min(found["precision"], found["recall"]) > 0.9


@pytest.mark.slow
def test_samples_get_the_asked_class_or_the_datas_mix():
    images, labels = flat_images(0)
    keep = (labels == "light") | (np.arange(2_000) % 3 == 0)
    flow = swf.fit(images[keep], key=KEY, labels=labels[keep], **SMALL)
    asked = NAMES[np.arange(400) % 2]
    brightness = flow.sample(KEY, 400, labels=asked).mean(axis=(1, 2, 3))
    assert np.mean((brightness > 0) == (asked == "light")) > 0.98
    assert (flow.sample(KEY, 400, labels="dark").mean(axis=(1, 2, 3)) < 0).mean() > 0.98
    assert (flow.sample(KEY, 400).mean(axis=(1, 2, 3)) > 0).mean() == pytest.approx(0.75, abs=0.07)
    with pytest.raises(UserError, match="knows only the labels"):
        flow.sample(KEY, 1, labels=0)


def test_inpainting_keeps_known_pixels_exactly_and_continues_them(both):
    images, labels = flat_images(1, 400)
    hidden = np.where(KNOWN[..., None], images, np.nan)
    # Brighter than any pixel of the data, and still kept.
    hidden[0, 0, 0] = 0.987654
    filled = np.asarray(both.inpaint(KEY, hidden, labels=labels))
    np.testing.assert_array_equal(filled[:, KNOWN], hidden[:, KNOWN])
    # The class alone would leave an error of 0.16.
    assert np.std(filled[:, ~KNOWN] - images[:, ~KNOWN]) < 0.08
    with pytest.raises(UserError, match="needs images to inpaint"):
        both.sample(KEY, 1)


def test_a_saved_flow_gives_the_same_samples_and_notices_other_directions(
    both, tmp_path, monkeypatch
):
    images, labels = flat_images(1, 400)
    both.save(tmp_path / "flow")
    ours, loaded = (
        f.inpaint(KEY, images, labels=labels) for f in (both, swf.load(tmp_path / "flow"))
    )
    np.testing.assert_array_equal(loaded, ours)
    seeded = np.random.RandomState
    monkeypatch.setattr(directions.np.random, "RandomState", lambda seed: seeded([*seed, 1]))
    with pytest.raises(UserError, match="no longer give the directions"):
        swf.load(tmp_path / "flow")


@pytest.mark.parametrize("while_fitting", [False, True])
def test_an_interrupted_fit_resumes_to_the_same_samples(both, tmp_path, monkeypatch, while_fitting):
    (data, labels), (images, asked) = flat_images(0), flat_images(1, 400)
    fitted, fit_stage = [], stages.fit_stage

    def dying_once(particles, data, stage, *others, **options):
        fitted.append(stage)
        if len(fitted) == 3:
            raise KeyboardInterrupt
        return fit_stage(particles, data, stage, *others, **options)

    def run():
        if not while_fitting:
            return fit_both(workdir=tmp_path).inpaint(KEY, images, labels=asked)
        wanted = {"count": 400, "images": images, "sample_labels": asked, "workdir": tmp_path}
        return swf.sample_while_fitting(data, key=KEY, labels=labels, mask=KNOWN, **wanted, **SMALL)

    monkeypatch.setattr(stages, "fit_stage", dying_once)
    monkeypatch.setattr(sliced, "_SAVING_FRACTION", np.inf)
    with pytest.raises(KeyboardInterrupt):
        run()
    for _ in range(2):
        np.testing.assert_array_equal(run(), both.inpaint(KEY, images, labels=asked))
    assert len(fitted) == len(both.stages) + 1
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["nothing", "leg-0"])
def test_stages_that_ran_ahead_of_the_saved_particles_or_are_lost_are_fitted_again(
    both, tmp_path, monkeypatch, lost
):
    with monkeypatch.context() as patch:
        # The particles are saved after the first stage alone, and the last stage never lands.
        patch.setattr(sliced, "_SAVING_FRACTION", 1e-9)
        write = sliced.write_tensors
        patch.setattr(sliced, "write_tensors", lambda *a: write(*a) if a[1] else sys.exit())
        with pytest.raises(SystemExit):
            fit_both(workdir=tmp_path)
    for file in tmp_path.glob(f"*/{lost}.safetensors"):
        file.unlink()
    assert eqx.tree_equal(fit_both(workdir=tmp_path).stages, both.stages)


def test_no_stage_moves_a_known_pixel(both):
    start = both.space.start(jax.random.split(KEY, 400), images=flat_images(1, 400)[0])
    for stage in both.stages:
        moves = np.asarray(stage(start).x - start.x)
        assert (moves[:, KNOWN].any(), moves[:, ~KNOWN].any()) == (False, True)


def test_an_outlier_leaves_the_rest_of_its_column_alone():
    rows = np.random.default_rng(0).normal(size=(5_000, 3))
    rows[0, 0] = 99_999
    samples = swf.fit(rows, key=KEY, particles=8_000).sample(KEY, 2_000)
    np.testing.assert_allclose(np.quantile(samples[:, 0], [0.16, 0.5, 0.84]), [-1, 0, 1], atol=0.15)


def test_images_with_no_channel_axis_are_grey_images():
    flat, deep = (np.zeros((9, 6, 10, *axis)) for axis in [(), (1,)])
    plans = [sliced.Fitting(x, None, None, sliced.Settings(), 0).stages for x in (flat, deep)]
    assert plans[0] == plans[1]


def test_a_fit_states_its_size_first_and_refuses_too_large_a_record(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "mmjax"):
        fit_both().save(tmp_path / "flow")
    stated = float(caplog.messages[0].split()[-2]) * 1e9
    assert stated == pytest.approx((tmp_path / "flow").stat().st_size, rel=0.02)
    with pytest.raises(UserError, match=r"would take 6[34].* GB.*sample_while_fitting"):
        fit_both(directions=10**9)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": np.zeros((9, 4, 4, 1), np.uint8)}, "127.5"),
        ({"data": np.full((9, 2), np.nan)}, "finite"),
        ({"data": np.zeros(9)}, "two or more examples"),
        ({"data": np.zeros((9, 3, 8, 8))}, "channels last"),
        ({"labels": np.zeros(8)}, "one label for each"),
        ({"labels": np.linspace(0, 1, 9)}, "must be classes"),
        ({"mask": np.ones(2, bool)}, "filled in"),
        ({"mask": np.zeros(3, bool)}, "example's shape"),
        ({"particles": 1e4}, "whole number"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        swf.fit(**{"data": np.zeros((9, 2)), "key": KEY} | changes)
