import json
import shutil

import jax
import numpy as np
import pytest

import mmjax
from mmjax.main import main
from tests.helpers import python


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(capsys, *arguments):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config=digts", "one of: celeba_swf"),
        ("--config=digits:tiny", "only variant is :smoke"),
        ("--config.seed=1", "Give --config"),
        ("--workdir=nowhere", "No run has started"),
        ("--config=cifar_score --config.data.source=cifar", "no data at 'cifar'"),
        ("--config=moons --config.flow.pretrained=flow.pt", "no such file or folder"),
        ("--config=moons --config.flow.pretrained=nowhere:flow", "No module named 'nowhere'"),
        ("--config=moons --config.evaluation.features=fid", "one of pixels, inception"),
        ("--config=moons --config.evaluation.features=dinov2", "the data is floats"),
        ("--config=digits --config.evaluation.feature_weights=a.pth", "are for inception"),
        (
            "--config=digits --config.evaluation.features=inception "
            "--config.evaluation.feature_weights=lost.pth",
            "lost.pth",
        ),
        ("--config=celeba_swf:classes", "one of: inpainting"),
        ("--config=mnist_swf:classes --config.data.source=checkerboard", "needs a label"),
        ("--config=mnist_swf:inpainting --config.data.source=moons", "needs images"),
        (
            "--config=mnist_swf:inpainting,smoke --config.data.source=digits --config.swf.mask=top",
            "one of bottom, right, centre, or an image",
        ),
        ("compare digits moons", "must be the same"),
        ("compare digits digits --features=vgg", "Choose from: pixels"),
        ("compare digits digits --split=dev", "Choose from: train"),
        ("--config.flow.train_step=5 --config=moons", "Did you mean flow.train_steps?"),
        ("--config=moons --config.seed one", "seed must be of type int"),
        ("--config=moons --config.flow.train_steps=0", "flow.train_steps must be a whole number"),
        ("--config=moons --config.score.sigma=-1", "score.sigma must be above 0"),
        ("--config=moons --config.sampler.solver=rk45", "one of euler"),
        ("--config=moons --config.correctors=scor", "one of score, classifier"),
        ("--config=moons --config.score.at_steps=9", "from 0 to 2, the sampler's steps"),
        ("--config=moons --config.schedule.presets=cifar10_score_1", "needs sampler.steps=10"),
        ("--config=moons --config.flow.net.kind=unet", "is for images"),
        ("--config=moons --config.data.validation_fraction=0", "Tuning needs"),
        ("--config=digits --config.flow.batch_size=2000", "Lower flow.batch_size"),
        ("--config=cifar_score --config.flow.net.width=32", "groups of 2 or more"),
        ("--config=cifar_score --config.flow.net.head_channels=7", "head_channels must divide"),
        ("--config=digits_studies:sigmas", "studies must be one of alone"),
        ("--config=digits --config.studies=parallel", "parallel cannot run: schedule.parallel"),
        ("--config=moons --config.flow.path=schrodinger_bridge", "path_sigma above 0"),
        ("--config=moons --config.flow.source=digits", "They must be the same"),
        ("--config=moons --config.sampler.guidance_scale=2", "needs flow.conditional"),
        ("--config=digits_guidance --config.flow.conditional=true", "an unconditional flow"),
        (
            "--config=moons --config.flow.conditional=true --config.data.source=checkerboard",
            "one label for each example",
        ),
        ("invert moons --workdir=nowhere --out=a.csv", "Give a new .npz"),
        ("generate --workdir=nowhere --out=a.npz", "no finished run"),
    ],
)
def test_a_mistake_gives_one_line_and_starts_nothing(capsys, tmp_path, flags, message):
    assert message in refusal(capsys, *flags.split())
    assert list(tmp_path.iterdir()) == []


def test_a_mistyped_key_in_a_config_file_is_named(capsys, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import mmjax\n"
        "def get_config():\n"
        "    config = mmjax.default_config()\n"
        "    config.flow.train_step = 5\n"
    )
    assert "train_step" in refusal(capsys, "--config=mine.py")


def test_help_and_mistyped_keys_need_no_jax():
    check = (
        "import sys; from mmjax.main import main; main(sys.argv[1:]); print('jax' in sys.modules)"
    )
    assert python("-c", check, "--config=digits", "--config.sed=1").stdout == "False\n"
    assert "generate" in python("-m", "mmjax.main", "--help").stdout


def test_generate_needs_only_the_workdir_and_ignores_the_batch_size(finished):
    common = ["generate", f"--workdir={finished}", "--count=11", "--seed=5"]
    assert main([*common, "--out=a.npz"]) == main([*common, "--out=b.csv", "--batch-size=4"]) == 0
    expected = mmjax.load(finished)(jax.random.key(5), 11)
    np.testing.assert_allclose(np.load("a.npz")["samples"], expected, atol=1e-5)
    np.testing.assert_allclose(np.loadtxt("b.csv", delimiter=","), expected, atol=1e-5)


def test_generate_refuses_to_lose_files_or_to_guess(capsys, finished, tmp_path):
    (tmp_path / "mine.npz").write_text("mine")
    common = [capsys, "generate", f"--workdir={finished}"]
    assert "--overwrite" in refusal(*common, "--out=mine.npz")
    assert "not empty" in refusal(*common, "--out=.")
    assert "not images" in refusal(*common, "--out=pngs")
    assert "Give a .npz" in refusal(*common, "--out=a.npy")
    assert "Choose from: eulerx10" in refusal(*common, "--out=a.npz", "--row=best")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("record", ["results.json", "stages/flow-*/checkpoints/format.json"])
def test_generate_refuses_a_newer_workdir(capsys, workdir, record):
    (path,) = workdir.glob(record)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    assert "Upgrade mmjax" in refusal(capsys, "generate", f"--workdir={workdir}", "--out=a.npz")


def test_generate_names_a_damaged_or_missing_checkpoint(capsys, workdir):
    arguments = [capsys, "generate", f"--workdir={workdir}", "--out=a.npz"]
    for path in workdir.glob("stages/flow-*/checkpoints/60/ema/**/d/*"):
        path.write_bytes(b"cut")
    assert "checkpoints/60" in refusal(*arguments)
    shutil.rmtree(*workdir.glob("stages/flow-*"))
    assert "no checkpoint" in refusal(*arguments)
    assert not any(workdir.glob("stages/flow-*"))
