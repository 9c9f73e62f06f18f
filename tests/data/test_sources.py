import gzip
import os
import pickle
import struct
import tarfile

import numpy as np
import pytest
from PIL import Image

from mmjax import UserError, load_data

RNG = np.random.default_rng(0)
COLOUR = RNG.integers(0, 256, (12, 6, 10, 3), dtype=np.uint8)
GREY = COLOUR[..., :1]
LABELS = np.arange(12) % 3


def assert_images(dataset, images, labels=None):
    np.testing.assert_array_equal(dataset.examples, images, strict=True)
    np.testing.assert_array_equal(dataset.labels, labels)


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("digits", (1797, 8, 8, 1), np.uint8),
        ("moons", (20_000, 2), np.float32),
        ("eight_gaussians", (20_000, 2), np.float32),
        ("checkerboard", (20_000, 2), np.float32),
    ],
)
def test_builtin_data_is_always_the_same(name, shape, dtype):
    examples = load_data(name).examples
    assert (examples.shape, examples.dtype) == (shape, dtype)
    np.testing.assert_array_equal(examples, load_data(name).examples)


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (COLOUR, COLOUR),
        (COLOUR.transpose(0, 3, 1, 2), COLOUR),
        (COLOUR.astype(np.int64), COLOUR),
        (COLOUR.astype(np.float32), COLOUR),
        (COLOUR / 255, COLOUR),
        (COLOUR / 127.5 - 1, COLOUR),
        (GREY[..., 0], GREY),
        (GREY > 127, np.uint8(255) * (GREY > 127)),
    ],
)
def test_image_arrays_in_any_common_form(tmp_path, saved, expected):
    np.save(tmp_path / "x.npy", saved)
    assert_images(load_data(tmp_path / "x.npy"), expected)


def test_npz_keys(tmp_path):
    path = tmp_path / "x.npz"
    np.savez(path, anything=COLOUR, labels=LABELS)
    assert_images(load_data(path), COLOUR, LABELS)
    np.savez(path, images=COLOUR, notes=np.array([{"never": "read"}]))
    assert_images(load_data(path), COLOUR)
    np.savez(path, x_train=GREY[:8], y_train=LABELS[:8, None], X_test=GREY[8:], y_test=LABELS[8:])
    assert_images(load_data(path), GREY, LABELS)
    assert_images(load_data(path, "test"), GREY[8:], LABELS[8:])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": GREY, "b": GREY}, "not clear which"),
        ({"x": np.array([[1.0, np.nan]])}, "NaN"),
        ({"x": RNG.normal(size=(4, 8, 8))}, "pixels run from"),
        ({"x": RNG.integers(0, 17, (4, 8, 8))}, "pixels run from 0 to 16"),
        ({"x": RNG.random(4), "y": RNG.random(4)}, "not classes"),
        ({"x": np.zeros((4, 8, 8, 5), np.uint8)}, "1 or 3 channels"),
        ({"x": np.zeros((0, 2))}, r"shape \(0, 2\)"),
        ({"x": np.array(["a"])}, "Save numbers"),
        ({"x": np.array([{}])}, "allow_pickle"),
        ({"x": GREY, "y": LABELS[:5]}, "12 examples"),
    ],
)
def test_bad_arrays_name_the_file_and_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(UserError, match=rf"bad\.npz.*{message}"):
        load_data(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    "name", ["x.npy", "x.npz", "x.tar.gz", "x-idx3-ubyte", "x-idx3-ubyte.gz", "x.xlsx"]
)
@pytest.mark.parametrize("content", [b"", b"<html>404</html>"])
def test_a_file_that_is_not_what_its_name_says_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=name):
        load_data(tmp_path / name)


def idx_bytes(array):
    header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
    return header + array.astype(np.uint8).tobytes()


@pytest.mark.parametrize(
    "endings", [["-ubyte"], [".ubyte"], ["-ubyte.gz"], ["-ubyte", "-ubyte.gz"]]
)
def test_idx_files_keep_their_test_split(tmp_path, endings):
    for ending in endings:
        pack = gzip.compress if ending.endswith("gz") else bytes
        for split, rows in [("train", slice(8)), ("t10k", slice(8, 12))]:
            for part, array in [("images-idx3", GREY[rows, ..., 0]), ("labels-idx1", LABELS[rows])]:
                (tmp_path / f"{split}-{part}{ending}").write_bytes(pack(idx_bytes(array)))
    assert_images(load_data(tmp_path), GREY, LABELS)
    assert_images(load_data(tmp_path, "test"), GREY[8:], LABELS[8:])
    assert_images(load_data(tmp_path / f"train-images-idx3{ending}"), GREY[:8], LABELS[:8])


def test_a_truncated_idx_file_is_refused(tmp_path):
    (tmp_path / "train-images-idx3-ubyte").write_bytes(idx_bytes(GREY[..., 0])[:-60])
    with pytest.raises(UserError, match="should hold 720 values, not 660"):
        load_data(tmp_path)


def write_cifar(folder, images, binary):
    folder.mkdir()
    for n, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        labels = LABELS[2 * n : 2 * n + 2]
        planes = images[2 * n : 2 * n + 2].transpose(0, 3, 1, 2).reshape(2, -1)
        if binary:
            np.column_stack([labels, planes]).astype(np.uint8).tofile(folder / f"{name}.bin")
        else:
            batch = {"data": planes, "labels": labels.tolist()}
            (folder / name).write_bytes(pickle.dumps(batch, protocol=3))


@pytest.mark.parametrize("version", ["py", "bin"])
def test_cifar_packed_or_unpacked(tmp_path, version):
    images = RNG.integers(0, 256, (12, 32, 32, 3), dtype=np.uint8)
    folder = tmp_path / f"cifar-10-batches-{version}"
    write_cifar(folder, images, binary=version == "bin")
    with tarfile.open(tmp_path / "cifar-10.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for source in (folder, tmp_path, tmp_path / "cifar-10.tar.gz"):
        assert_images(load_data(source), images, LABELS)
        assert_images(load_data(source, "test"), images[10:], LABELS[10:])
    next(folder.glob("data_batch_3*")).unlink()
    with pytest.raises(UserError, match="data_batch_3 is missing"):
        load_data(folder)


def test_a_cifar_batch_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(UserError, match="mkdir"):
        load_data(tmp_path)
    assert not (tmp_path / "ran").exists()


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(path, **options)


def test_subfolders_are_classes_and_system_files_are_skipped(tmp_path):
    for n, name in enumerate(["ants/a.PNG", "ants/deep/b.bmp", "bées/c.tiff"]):
        save(tmp_path / name, COLOUR[n])
    (tmp_path / "ants/._a.PNG").write_text("resource fork")
    (tmp_path / "notes.txt").write_text("text")
    save(tmp_path / ".thumbnails/d.png", COLOUR[0, :2])
    assert_images(load_data(tmp_path), COLOUR[:3], [0, 0, 1])


@pytest.mark.parametrize(
    "tops", [("train", "train", "val"), ("Train", "Train", "Test"), ("train", "valid", "test")]
)
def test_top_folders_named_as_splits_are_splits_with_shared_classes(tmp_path, tops):
    for n, (top, label) in enumerate(zip(tops, "abb", strict=True)):
        save(tmp_path / top / label / "0.png", COLOUR[n])
    assert_images(load_data(tmp_path), COLOUR[:3], [0, 1, 1])
    assert_images(load_data(tmp_path, "test"), COLOUR[2:3], [1])
    save(tmp_path / "stray.png", COLOUR[0])
    with pytest.raises(UserError, match=r"stray\.png lies beside"):
        load_data(tmp_path)


def test_linked_folders_are_read_once_and_train_can_be_a_class(tmp_path):
    save(tmp_path / "data/car/0.png", COLOUR[0])
    save(tmp_path / "elsewhere/0.png", COLOUR[1])
    (tmp_path / "data/train").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/car/loop").symlink_to(tmp_path / "data")
    assert_images(load_data(tmp_path / "data"), COLOUR[:2], [0, 1])


def test_one_picture_saved_in_many_ways_reads_the_same(tmp_path):
    picture = Image.fromarray(GREY[0, ..., 0])
    for mode in ("L", "RGB", "RGBA", "LA", "P", "CMYK"):
        save(tmp_path / f"{mode}.tiff", picture.convert(mode))
    save(tmp_path / "deep.png", GREY[0, ..., 0].astype(np.uint16) * 257)
    turned = Image.Exif()
    turned[0x0112] = 6
    save(tmp_path / "turned.png", picture.rotate(90, expand=True), exif=turned)
    assert_images(load_data(tmp_path), GREY[[0] * 8])


def test_mixed_sizes_need_an_image_size_which_crops_the_centre(tmp_path):
    save(tmp_path / "a.png", COLOUR[0])
    save(tmp_path / "b.png", COLOUR[1, :, :6])
    with pytest.raises(UserError, match=r"a\.png is 10x6 but .*b\.png is 6x6.*image_size"):
        load_data(tmp_path)
    assert_images(
        load_data(tmp_path, image_size=6), np.stack([COLOUR[0, :, 2:8], COLOUR[1, :, :6]])
    )


def test_empty_folders_cut_images_and_missing_paths_are_named(tmp_path):
    with pytest.raises(UserError, match="no images"):
        load_data(tmp_path)
    save(tmp_path / "cut.png", COLOUR[0])
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:100])
    with pytest.raises(UserError, match=r"cut\.png is damaged"):
        load_data(tmp_path)
    with pytest.raises(UserError, match=r"no data at 'digts'.*digits"):
        load_data("digts")


def test_a_crop_takes_the_centre_before_resizing(tmp_path):
    picture = np.zeros((218, 178), np.uint8)
    picture[39:179, 19:159] = 200
    Image.fromarray(picture).save(tmp_path / "face.png")
    cropped = load_data(tmp_path, image_size=64, crop=140).examples
    np.testing.assert_array_equal(cropped, np.full((1, 64, 64, 1), 200))
    with pytest.raises(UserError, match="too small to crop"):
        load_data(tmp_path, crop=200)
