import gzip
import shutil
import struct
import tarfile
import unicodedata
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mmjax import UserError, load_data
from mmjax.data.sources import read_source
from tests.helpers import ROOT

IMAGES = np.random.default_rng(0).integers(0, 256, (4, 6, 10, 3), dtype=np.uint8)
SMOOTH = np.uint8(np.indices((24, 32)).sum(axis=0)[..., None] * [2, 3, 4])


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@given(
    st.sampled_from([(0, 1), (-1, 1), (0, 255)]),
    st.sampled_from([np.float16, np.float32, np.float64]),
    st.sampled_from([1, 3]),
    st.tuples(st.integers(4, 9), st.integers(4, 9)),
    st.booleans(),
)
def test_any_usual_array_gives_the_same_images(
    tmp_path_factory, ends, dtype, channels, size, first
):
    images = np.random.default_rng(0).integers(0, 256, (3, *size, channels), dtype=np.uint8)
    saved = (ends[0] + images * ((ends[1] - ends[0]) / 255)).astype(dtype)
    path = tmp_path_factory.mktemp("array") / "x.npy"
    np.save(path, saved.transpose(0, 3, 1, 2) if first else saved)
    np.testing.assert_array_equal(load_data(path).examples, images, strict=True)


@pytest.mark.parametrize(
    ("saved", "setting", "value", "expected"),
    [
        (IMAGES[:, :3], "channels", "last", IMAGES[:, :3]),
        (IMAGES[:, :3], "channels", "first", IMAGES[:, :3].transpose(0, 2, 3, 1)),
        (IMAGES[0], "channels", "none", IMAGES[0, ..., None]),
        (IMAGES * np.uint16(257), "pixel_range", (0, 65_535), IMAGES),
        (np.where(IMAGES, IMAGES / 255, -0.03), "pixel_range", (0, 1), IMAGES),
    ],
)
def test_an_unclear_array_names_the_setting_that_decides(tmp_path, saved, setting, value, expected):
    np.save(tmp_path / "x.npy", saved)
    with pytest.raises(UserError, match=f"data.{setting}"):
        load_data(tmp_path / "x.npy")
    found = load_data(tmp_path / "x.npy", **{setting: value})
    np.testing.assert_array_equal(found.examples, expected)


@pytest.mark.parametrize("suffix", ["JPG", "jfif", "avif", "jp2", "webp", "Tif", "pnm"])
def test_each_format_is_read(tmp_path, suffix):
    save(tmp_path / f"a.{suffix}", SMOOTH)
    assert np.abs(load_data(tmp_path).examples[0] - SMOOTH.astype(int)).mean() < 3


def test_a_scanners_deep_or_many_paged_files(tmp_path):
    save(tmp_path / "a.tif", IMAGES[0, ..., 0] * np.uint16(16))
    with pytest.raises(UserError, match=r"nearly black.*data\.pixel_range"):
        load_data(tmp_path)
    found = load_data(tmp_path, pixel_range=(0, 16 * 255)).examples
    np.testing.assert_array_equal(found, IMAGES[:1, ..., :1])
    save(tmp_path / "a.tif", IMAGES[0], append_images=[Image.fromarray(IMAGES[1])])
    with pytest.raises(UserError, match=r"a\.tif has several pages"):
        load_data(tmp_path)


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_an_unpacked_archive_has_the_same_order_and_classes_on_any_system(tmp_path, form):
    for image, name in zip(IMAGES, ["ez/1.png", "f/1.png", "é/z.png", "é/ä.png"], strict=True):
        save(tmp_path / "photos" / unicodedata.normalize(form, name), image)
    for junk in ("__MACOSX/photos/f/1.png", "photos/f/@eaDir/1.png/thumb.png"):
        save(tmp_path / junk, SMOOTH)
    examples, labels = load_data(tmp_path)
    np.testing.assert_array_equal(examples, IMAGES)
    assert labels.tolist() == [0, 1, 2, 2]


def test_max_side_resizes_only_what_is_larger_or_mixed(tmp_path):
    turned = Image.Exif()
    turned[0x0112] = 6
    save(tmp_path / "a.png", IMAGES[0])
    save(tmp_path / "b.png", np.rot90(IMAGES[1]), exif=turned)
    np.testing.assert_array_equal(load_data(tmp_path, max_side=10).examples, IMAGES[:2])
    assert load_data(tmp_path, max_side=8).examples.shape == (2, 8, 8, 3)
    save(tmp_path / "c.png", IMAGES[2, :, :7])
    assert load_data(tmp_path, max_side=10).examples.shape == (3, 10, 10, 3)


def test_a_picture_of_too_many_pixels_is_refused_unread(tmp_path):
    save(path := tmp_path / "a.png", IMAGES[0])
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    with pytest.raises(UserError, match=r"a\.png is too large"):
        load_data(tmp_path)


@pytest.mark.parametrize("name", ["x.npz", "x.xlsx", "x.tar.gz", "x-idx3-ubyte.gz"])
def test_an_archive_that_expands_past_the_limit_is_refused_unread(tmp_path, name):
    path, size = tmp_path / name, 2**30
    if name.endswith("tar.gz"):
        member = tarfile.TarInfo("data_batch_1")
        member.size = size
        path.write_bytes(gzip.compress(member.tobuf()))
    elif name.endswith("gz"):
        path.write_bytes(gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 2**10, 2**10, 2**10)))
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("x.npy", b"")
            archive.getinfo("x.npy").file_size = size
    with pytest.raises(UserError, match=f"{name}.*expand to 1,073,74.*limit"):
        load_data(path)


@pytest.mark.parametrize(
    "tops",
    [("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test"), ("train", "eval")],
)
def test_splits_under_their_other_usual_names(tmp_path, tops):
    for image, name in zip(IMAGES, ["{0}/cat", "{0}/dog", "{1}/dog"], strict=False):
        save(tmp_path / name.format(*tops) / "a.png", image)
    source = read_source(tmp_path)
    assert (source.train.labels.tolist(), source.test.labels.tolist()) == ([0, 1], [1])
    assert source.label_names == ("cat", "dog")
    save(tmp_path / tops[1] / "unlabelled.png", IMAGES[3])
    source = read_source(tmp_path)
    assert (source.train.labels.tolist(), source.test.labels) == ([0, 1], None)


def test_what_is_left_out_of_a_folder_is_named(tmp_path, caplog):
    save(tmp_path / "cat/a.png", IMAGES[0])
    save(tmp_path / "cover.png", IMAGES[1])
    (tmp_path / "cat/b.CR2").touch()
    assert load_data(tmp_path).labels is None
    assert "cover.png is in no subfolder" in caplog.text
    assert "b.CR2" in caplog.text


def test_deep_grey_that_is_inverted_or_beyond_16_bits(tmp_path):
    grey = IMAGES[0, ..., 0]
    save(path := tmp_path / "a.tif", grey * np.uint16(257))
    black_is_zero = struct.pack("<HHII", 262, 3, 1, 1)
    path.write_bytes(path.read_bytes().replace(black_is_zero, struct.pack("<HHII", 262, 3, 1, 0)))
    np.testing.assert_array_equal(load_data(tmp_path).examples[0, ..., 0], 255 - grey)
    save(path, grey * np.int32(10_000))
    with pytest.raises(UserError, match=r"a\.tif has int32 pixels.*pixel_range"):
        load_data(tmp_path)


def test_a_phones_heic_is_read(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/red_over_blue.heic", tmp_path / "IMG_0001.HEIC")
    (image,) = load_data(tmp_path).examples
    assert image.shape == (64, 96, 3)
    np.testing.assert_allclose(image[[0, -1], 0], [[200, 40, 40], [40, 40, 200]], atol=4)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_bright_images_and_bytes_read_alike_beside_others_of_their_data(tmp_path, dtype):
    bright = np.maximum(IMAGES, 128)
    for array in (bright / 127.5 - 1, bright / 255):
        np.save(tmp_path / "x.npy", array.astype(dtype))
        np.testing.assert_array_equal(load_data(tmp_path / "x.npy").examples, bright)
    np.save(tmp_path / "x.npy", np.where(IMAGES > 128, 1, 0.2).astype(dtype))
    assert load_data(tmp_path / "x.npy").examples.min() == 51
    np.save(tmp_path / "x.npy", IMAGES)
    for ends in [(-1, 1), (0, 1), (0, 4_095)]:
        found = load_data(tmp_path / "x.npy", pixel_range=ends)
        np.testing.assert_array_equal(found.examples, IMAGES)
    np.save(tmp_path / "x.npy", IMAGES // 128)
    assert load_data(tmp_path / "x.npy", pixel_range=(0, 1)).examples.max() == 255
