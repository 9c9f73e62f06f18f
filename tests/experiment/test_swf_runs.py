import jax
import numpy as np
import pytest
from PIL import Image

import mmjax
from mmjax import UserError
from mmjax.main import main
from mmjax.randomness import derive_seed
from tests.helpers import tiny_config


def digits_config(task):
    config = mmjax.load_config(f"mnist_swf:{task},smoke")
    config.data.source = "digits"
    config.swf.update(directions=2_000, knots=4)
    return config


def samples_of(workdir, results):
    return np.load(workdir / results["rows"][0]["samples"])["samples"]


@pytest.mark.slow
def test_a_run_by_class_generates_a_class_and_rides_where_its_record_is_too_large(tmp_path):
    config, digits = digits_config("classes"), mmjax.load_data("digits")
    recorded = samples_of(tmp_path, mmjax.run(config, tmp_path))
    flags = ["generate", f"--workdir={tmp_path}", f"--out={tmp_path}/a.npz", "--count=64"]
    assert main([*flags, "--label=11"]) == main([*flags, "--images=digits"]) == 1
    assert main([*flags, "--label=4"]) == 0
    means = np.stack([digits.examples[digits.labels == n].mean(axis=0) for n in range(10)])
    fours = np.load(tmp_path / "a.npz")["samples"]
    assert np.mean(np.square(fours[:, None] - means).sum((2, 3, 4)).argmin(1) == 4) > 0.8
    assert "A class in each column" in (tmp_path / "report.html").read_text()
    with pytest.raises(UserError, match="no velocity"):
        mmjax.load_flow(tmp_path)

    config.swf.max_record_gb = 0.0
    np.testing.assert_array_equal(samples_of(tmp_path, mmjax.run(config, tmp_path)), recorded)
    with pytest.raises(UserError, match="no record"):
        mmjax.load(tmp_path)


def test_a_run_inpaints_with_a_drawn_mask_and_never_changes_a_known_pixel(tmp_path):
    known = np.random.default_rng(0).random((8, 8)) < 0.5
    Image.fromarray(known).convert("RGB").save(tmp_path / "mask.png")
    config, workdir = digits_config("inpainting"), tmp_path / "run"
    config.swf.mask = str(tmp_path / "mask.png")
    filled = samples_of(workdir, mmjax.run(config, workdir))
    held_out = mmjax.load_data("digits", "validation").examples
    assert {image[known].tobytes() for image in filled} <= {i[known].tobytes() for i in held_out}

    images = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 1), np.uint8)
    np.save(tmp_path / "mine.npy", images)
    with pytest.raises(UserError, match="Give --images"):
        mmjax.generate(workdir, tmp_path / "a.npz", count=99)
    assert mmjax.generate(workdir, tmp_path / "a.npz", count=99, images=tmp_path / "mine.npy") == 64
    filled = np.load(tmp_path / "a.npz")["samples"]
    np.testing.assert_array_equal(filled[:, known], images[:, known])
    assert np.mean(filled[:, ~known] == images[:, ~known]) < 0.1


def test_a_run_on_rows_reports_new_samples_of_the_flow_that_it_saves(tmp_path):
    config = mmjax.default_config()
    config.method, config.data.source, config.evaluation.count = "swf", "moons", 500
    config.swf.update(examples=2_000, particles=2_000, knots=8)
    config.evaluation.reference_count = 500
    results = mmjax.run(config, tmp_path)
    assert results["rows"][0]["metrics"]["precision"] > 0.8
    mmjax.generate(tmp_path, tmp_path / "a.npz", count=500, seed=derive_seed(0, "evaluation"))
    generated = np.load(tmp_path / "a.npz")["samples"]
    np.testing.assert_allclose(generated, samples_of(tmp_path, results), atol=1e-4)
    assert mmjax.run(config, tmp_path) == results


@pytest.mark.slow
def test_the_sliced_corrector_is_tuned_counted_and_loaded_like_the_others(workdir):
    config = tiny_config()
    config.correctors, config.schedule.presets = ("sliced",), ()
    config.sliced.update(directions=16, knots=8, at_steps=(8, -1))
    plain, corrected, *_ = mmjax.run(config, workdir)["rows"]
    assert (corrected["corrector"], corrected["nfe"]) == ("sliced", plain["nfe"])
    assert corrected["cost"] > plain["cost"]
    assert corrected["metrics"]["swd"] < 0.7 * plain["metrics"]["swd"]
    sampler = mmjax.load(workdir, row=corrected["name"])
    samples = sampler(jax.random.key(derive_seed(0, "evaluation")), 256)
    np.testing.assert_allclose(
        samples, np.load(workdir / corrected["samples"])["samples"], atol=1e-5
    )
