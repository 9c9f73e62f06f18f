import re

import numpy as np
import pytest
from PIL import Image

import mmjax
from mmjax.experiment.checks import check_config
from mmjax.experiment.config.loading import flatten, override
from tests.helpers import ROOT

NAMES = sorted(path.stem for path in (ROOT / "configs").glob("*.py"))
VARIANTS = ["cifar_swf:classes,full,", "mnist_swf:inpainting,"]
SHAPES = {
    "cifar10": (32, 32, 3),
    "fashion_mnist": (28, 28),
    "mnist": (28, 28),
    "tfds:imagenet_resized/64x64": (64, 64, 3),
    "img_align_celeba": (218, 178, 3),
    "": (23, 17, 3),
}


@pytest.mark.parametrize("name", NAMES)
def test_each_config_is_valid_and_is_found_by_name_or_path(name):
    for variant in ("", ":smoke"):
        config = mmjax.load_config(name + variant)
        check_config(config)
        assert config == mmjax.load_config(f"{ROOT}/configs/{name}.py{variant}")


@pytest.mark.smoke
@pytest.mark.parametrize("spec", [*(f"{name}:" for name in NAMES), *VARIANTS])
def test_each_smoke_variant_runs(spec, tmp_path):
    config, name = mmjax.load_config(f"{spec}smoke"), spec.partition(":")[0]
    if shape := SHAPES.get(config.data.source):
        images = np.random.default_rng(0).integers(0, 99, (200, *shape), "u1")
        config.data.source, config.schedule.count = str(tmp_path), 32
        for n, image in enumerate(images):
            (tmp_path / str(n % 2)).mkdir(exist_ok=True)
            Image.fromarray(image).save(tmp_path / f"{n % 2}/{n}.png")
    rows = mmjax.run(config, tmp_path / "run")["rows"]
    assert all(np.isfinite(row["metrics"]["fd"]) for row in rows)
    papers_nfe = {"cifar_score": [41, 43, 51], "cifar_classifier": [42, 46, 50, 62]}
    papers_nfe["imagenet64_score"] = [21, 22, 26]
    papers_nfe["cifar_table1"] = papers_nfe["cifar_classifier"] + papers_nfe["cifar_score"]
    if name in papers_nfe:
        assert [row["nfe"] for row in rows if row["corrector"]] == papers_nfe[name]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("seed", "3", 3),
        ("flow.train_steps", "1e5", 100_000),
        ("score.sigma", "1", 1.0),
        ("data.flip", "true", True),
        ("data.source", "2024", "2024"),
        ("correctors", "score", ("score",)),
        ("correctors", "classifier,score", ("classifier", "score")),
        ("correctors", "('score',)", ("score",)),
        ("correctors", "", ()),
        ("score.at_steps", "[0, 4]", (0, 4)),
    ],
)
def test_overrides_as_people_type_them(key, text, value):
    config = mmjax.default_config()
    override(config, key, text)
    assert repr(config[key]) == repr(value)


def test_the_manual_names_every_setting():
    manual = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text()))
    for key, _ in flatten(mmjax.default_config().to_dict()):
        assert (
            key in manual
            or re.sub(r"^(flow|score|classifier|guidance|flow_corrector)\.", "", key) in manual
        )
