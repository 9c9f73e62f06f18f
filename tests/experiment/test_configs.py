import base64
import io
import re

import numpy as np
import pytest
from PIL import Image

import mmjax
from mmjax.experiment.checks import check_config
from mmjax.experiment.config.defaults import NETWORKS
from mmjax.experiment.config.loading import flatten, override
from mmjax.randomness import derive_seed
from tests.helpers import ROOT

NAMES = sorted(path.stem for path in (ROOT / "configs").glob("*.py"))
# Each family runs in one workdir, where its configs promise to reuse one flow.
FAMILIES = [
    "cifar_score cifar_classifier cifar_table1 cifar_studies",
    "cifar_guidance",
    "cifar_short",
    "imagenet64_score",
    "cifar_ddpm cifar_ddpm_improve",
    "fashion_score fashion_improve",
    "custom",
    "digits digits_improve digits_guidance digits_studies",
    "digits_conditional",
    "moons",
    "gaussians_to_moons",
    "celeba_swf",
    "cifar_swf:classes,full",
    "fashion_swf",
    "mnist_swf:inpainting",
]
PAPERS_NFE = {
    "cifar_score": [41, 43, 51],
    "cifar_classifier": [42, 46, 50, 62],
    "cifar_table1": [42, 46, 50, 62, 41, 43, 51],
    "imagenet64_score": [21, 22, 26],
}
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


def test_each_config_has_a_smoke_run():
    assert sorted(spec.partition(":")[0] for spec in " ".join(FAMILIES).split()) == NAMES


def smoke_config(spec, folder):
    """Dark noise in two classes takes the place of images that would be downloaded."""
    config = mmjax.load_config(f"{spec},smoke" if ":" in spec else f"{spec}:smoke")
    if shape := SHAPES.get(config.data.source):
        config.data.source, config.schedule.count = str(folder), 32
        # Noise has nothing to learn, so a few steps and samples show as much as many.
        for name in NETWORKS:
            config[name].train_steps = 6
        config.marginals.update(backward_count=16, forward_count=16)
        config.evaluation.update(count=12, solvers=("midpoint",))
        config.diagnosis.count = min(config.diagnosis.count, 8)
        if not folder.exists():
            for n, image in enumerate(
                np.random.default_rng(0).integers(0, 99, (200, *shape), "u1")
            ):
                (folder / str(n % 2)).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{n % 2}/{n}.png")
    return config


def check_rows(results, workdir):
    rows = {row["name"]: row for row in results["rows"]}
    for row in rows.values():
        samples = np.load(workdir / row["samples"])["samples"]
        assert samples.shape[1:] == tuple(results["units"]["shape"])
        assert len(np.unique(samples, axis=0)) > len(samples) / 2
        assert 0 < row["metrics"]["fd"] < np.inf
        if row["corrector"]:
            assert not rows[row["baseline"]]["corrector"]


def check_report(results, workdir):
    page = (workdir / "report.html").read_text()
    assert results["chosen"] in page
    pictures = re.findall(r'src="data:image/png;base64,(.*?)"', page)
    assert len(pictures) >= 2
    for picture in pictures:
        Image.open(io.BytesIO(base64.b64decode(picture))).verify()


def check_generate(results, workdir, out):
    (row,) = (row for row in results["rows"] if row["name"] == results["chosen"])
    measured = np.load(workdir / row["samples"])["samples"]
    mmjax.generate(workdir, out, count=len(measured), seed=derive_seed(0, "evaluation"))
    level = 1 if measured.dtype == np.uint8 else 1e-3
    np.testing.assert_allclose(np.load(out)["samples"].astype(float), measured, atol=level)


@pytest.mark.smoke
@pytest.mark.parametrize("family", FAMILIES)
def test_smoke_variants_share_a_flow_and_report_what_generate_gives(family, tmp_path):
    workdir = tmp_path / "run"
    for spec in family.split():
        config = smoke_config(spec, tmp_path / "data")
        results = mmjax.run(config, workdir)
        check_rows(results, workdir)
        check_report(results, workdir)
        # The others are measured on held-out examples or labels, which `generate` isn't given.
        if not config.flow.source and config.swf.task == "unconditional":
            check_generate(results, workdir, tmp_path / f"{spec}.npz")
        if spec in PAPERS_NFE:
            assert [row["nfe"] for row in results["rows"] if row["corrector"]] == PAPERS_NFE[spec]
    assert len(list(workdir.glob("stages/flow-*"))) == (config.method != "swf")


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
