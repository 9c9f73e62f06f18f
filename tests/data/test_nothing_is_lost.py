"""Files that could be misread silently. Each is read rightly, or refused with the cause."""

import json
import struct
import zipfile
import zlib

import numpy as np
import openpyxl
import pytest
from PIL import Image, ImageCms

from mmjax import UserError, compare, load_data
from mmjax.data.sources import read_source
from mmjax.storage.samples import write_csv

UNIFORM = np.random.default_rng(0).random((50, 16, 16, 3))
IMAGES = np.uint8(256 * UNIFORM[:4])


def table(folder, text):
    (folder / "x.csv").write_text(text, encoding="utf-8")
    return folder / "x.csv"


def workbook(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(folder / "x.xlsx")
    return folder / "x.xlsx"


def replace_in_archive(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


@pytest.mark.parametrize(
    "values",
    [
        [20230611, 20191224, 20230102],
        [1686441601, 1386441602, 1686441777],
        [1686441601001, 1686441601002, 1686441601007],
        [1686441601.25, 1686441602.5, 1686441999.75],
        [2460106.512, 2460106.538, 2460107.001],
        [-20230611, -20230614, -20230613],
    ],
)
def test_a_column_that_float32_would_merge_is_named(tmp_path, values):
    rows = "".join(f"{a},{value}\n" for a, value in zip([0.5, 0.1, 0.3], values, strict=True))
    with pytest.raises(UserError, match=r"column 'when' has .* rounds to .*id_columns"):
        load_data(table(tmp_path, f"a,when\n{rows}"))
    assert load_data(tmp_path / "x.csv", id_columns="when").examples.shape == (3, 1)
    np.save(tmp_path / "x.npy", np.array([[0, value] for value in values]))
    with pytest.raises(UserError, match=r"column 2 has .* rounds to"):
        load_data(tmp_path / "x.npy")


@pytest.mark.parametrize(
    "values",
    [
        [3.14159265358979, 0.1, 2e-9],
        [48.856613, 48.861201, 48.850907],
        [512345.678, 498765.432, 503210.987],
        [2.5e12, 2.6e12, 2.4e12],
        [1.98847123e30, 1.9123456789e30, 2.0123456789e30],
        [0.1, 0.1, 0.1],
        [0.1 + 0.2, 0.3, 0.3],
        [1.0000001, 0.99999994, 1.0],
    ],
)
def test_ordinary_numbers_are_read(tmp_path, values):
    examples = load_data(table(tmp_path, "\n".join(["a", *map(repr, values)]))).examples
    np.testing.assert_array_equal(examples[:, 0], np.float32(values))


def test_large_amounts_are_rounded_with_a_warning_and_samples_read_back(tmp_path, caplog):
    rows = np.float32(1.7e9 + 1e4 * UNIFORM[:, 0, 0])
    write_csv(tmp_path / "samples.csv", [rows], len(rows), ("a", "b", "c"))
    np.testing.assert_array_equal(load_data(tmp_path / "samples.csv").examples, rows)
    assert not caplog.text
    assert len(load_data(table(tmp_path, "people\n1411778724\n38250\n")).examples) == 2
    assert "column 'people' has 1411778724" in caplog.text


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#REF!", "=A2*2"])
@pytest.mark.parametrize(("header", "place"), [(1, 0), (1, 2), (1, 3), (0, 0), (0, 3)])
def test_a_workbooks_row_without_values_is_named(tmp_path, cell, header, place):
    rows = [[1.5, 0.25], [3.5, 0.125], [2.5, 0.5]]
    rows.insert(place, [cell, cell])
    with pytest.raises(UserError) as caught:
        load_data(workbook(tmp_path, data=[["a\n(cm)", "b"]] * header + rows))
    assert f"line {header + place + 1} has {cell!r}" in str(caught.value)


def test_errors_are_no_labels_and_do_not_matter_in_columns_left_out(tmp_path):
    path = workbook(tmp_path, data=[["a", "kind"], [1.5, "x"], [2.5, "#N/A"], [0.5, "=B2"]])
    with pytest.raises(UserError, match="line 3 has '#N/A' in column 'kind'"):
        load_data(path, label_column="kind")
    assert load_data(path, id_columns="kind").examples.tolist() == [[1.5], [2.5], [0.5]]


def test_a_formulas_value_is_read_unless_it_is_a_placeholder(tmp_path):
    path = workbook(tmp_path, data=[["a", "b"], [1.5, "=A2-A2"], [2.5, "=A3-A3"]])
    replace_in_archive(path, b"<v />", b"<v>0</v>")
    with pytest.raises(UserError, match=r"line 2 has '=A2-A2'.*no value yet"):
        load_data(path)
    replace_in_archive(path, b'fullCalcOnLoad="1"', b"")
    assert load_data(path).examples.tolist() == [[1.5, 0], [2.5, 0]]


def test_an_open_document_with_an_error_or_an_uncomputed_formula(tmp_path):
    number = '<table:table-cell office:value-type="float" office:value="1.5"/>'
    error = (
        '<table:table-cell table:formula="of:=1/0" office:value-type="string" '
        'office:string-value="" calcext:value-type="error"><text:p>#DIV/0!</text:p>'
        "</table:table-cell>"
    )
    uncomputed = '<table:table-cell table:formula="of:=1+1"/>'
    for cell, message in [(error, "line 2 has '#DIV/0!'"), (uncomputed, r"'=1\+1' has no value")]:
        rows = "".join(f"<table:table-row>{c}</table:table-row>" for c in (number, cell, number))
        with zipfile.ZipFile(tmp_path / "x.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
            archive.writestr("content.xml", f'<table:table table:name="a">{rows}</table:table>')
        with pytest.raises(UserError, match=message):
            load_data(tmp_path / "x.ods")


def test_a_workbooks_text_has_its_own_decimal_mark(tmp_path):
    path = workbook(tmp_path, data=[["a", "b"], ["30,56", 1.234], [2.5, "1.200,5"]])
    for decimal in ("", "comma"):
        examples = load_data(path, decimal=decimal).examples
        np.testing.assert_array_equal(examples, np.float32([[30.56, 1.234], [2.5, 1200.5]]))
    path = workbook(tmp_path, data=[["a"], ["1,250"], [2.5]])
    with pytest.raises(UserError, match=r"1,250.*data\.decimal"):
        load_data(path)
    assert load_data(path, decimal="comma").examples.tolist() == [[1.25], [2.5]]
    assert load_data(path, decimal="point").examples.tolist() == [[1250], [2.5]]


def test_a_sheet_is_chosen_by_name_or_number_and_never_by_default(tmp_path):
    path = workbook(tmp_path, May=[["a"], [1.5]], empty=[], June=[["a"], [2.5]])
    for sheet in ("", "July", "empty", 4):
        with pytest.raises(UserError, match=r"2 sheets.*'May', 'June'.*data\.sheet"):
            load_data(path, sheet=sheet)
    chosen = [load_data(path, sheet=sheet).examples.item() for sheet in ("May", "June", 1, "3")]
    assert chosen == [1.5, 2.5, 1.5, 2.5]


@pytest.mark.parametrize(
    "pair",
    [
        ("Birch", "birch"),
        ("Straße", "STRASSE"),
        ("1", "1.0"),
        ("Oak", "Oak."),
        ("oak", "oak\u200b"),
    ],
)
def test_two_spellings_of_a_label_are_named(tmp_path, pair):
    np.savez(tmp_path / "x.npz", x=UNIFORM[:2, 0, 0], y=pair)
    for top, name in zip(("train", "test"), pair, strict=True):
        save(tmp_path / "photos" / top / name / "a.png", IMAGES[0])
    path = table(tmp_path, "a,tree\n1.5,{}\n2.5,{}\n".format(*pair))
    for source, label in [(path, "tree"), (tmp_path / "x.npz", ""), (tmp_path / "photos", "")]:
        with pytest.raises(UserError, match="may be one class") as caught:
            load_data(source, label_column=label)
        assert all(repr(name) in str(caught.value) for name in pair)


def test_an_accent_is_one_letter_and_signs_tell_classes_apart(tmp_path):
    path = table(tmp_path, "a,kind\n1.5,\xe9\n2.5,e\u0301\n0.5,A+\n3.5,A-\n")
    assert load_data(path, label_column="kind").labels.tolist() == ["\xe9", "\xe9", "A+", "A-"]


def test_an_unnamed_first_column_of_measurements_is_not_dropped(tmp_path):
    path = table(tmp_path, ",b,c\n0.31,2.5,1\n0.27,1.5,2\n")
    with pytest.raises(UserError, match=r"first column has no name.*0\.31.*id_columns"):
        load_data(path)
    assert load_data(path, id_columns=1).examples.tolist() == [[2.5, 1], [1.5, 2]]


@pytest.mark.parametrize(
    "array",
    [
        1e-3 * UNIFORM.reshape(50, -1, 1),
        20 + 5 * UNIFORM.reshape(50, -1, 4),
        UNIFORM.reshape(50, -1, 2),
        UNIFORM.reshape(50, -1, 3),
        UNIFORM.reshape(50, 12, 8, 8)[:, :4],
        UNIFORM.reshape(50, 8, 8, 12)[..., :4].astype(np.float16),
        UNIFORM.reshape(50, 2, 3, 4, -1).astype(">f4"),
        UNIFORM.reshape(50, 3, -1, 1),
        np.stack([UNIFORM[..., 0, 0] > 0.5, 1e-5 * UNIFORM[..., 0, 1]], axis=-1),
    ],
)
def test_floats_that_are_not_images_are_never_rounded_to_bytes(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    examples = load_data(tmp_path / "x.npy").examples
    np.testing.assert_array_equal(examples, array.astype(np.float32), strict=True)
    with pytest.raises(UserError, match=r"not images.*data\.images=no"):
        load_data(tmp_path / "x.npy", images="yes")


@pytest.mark.parametrize(
    "array",
    [
        1e-7 * UNIFORM,
        100 * UNIFORM[..., 0],
        UNIFORM.reshape(50, 24, 32),
        (UNIFORM.transpose(0, 3, 1, 2) - 0.45) / 0.22,
        np.where(UNIFORM > 0.999, UNIFORM, UNIFORM / 100),
        np.int16(1_000 * UNIFORM.reshape(50, -1, 3)),
        IMAGES[None],
    ],
)
def test_an_array_that_may_be_images_is_floats_only_when_the_user_says_so(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(UserError, match=r"not images.*data\.images=no"):
        load_data(tmp_path / "x.npy")
    examples = load_data(tmp_path / "x.npy", images="no").examples
    np.testing.assert_array_equal(examples, array.astype(np.float32), strict=True)


def test_continuous_pixels_must_fill_their_range_or_be_given_one(tmp_path, caplog):
    for black, white in [(0, 1), (-1, 1), (0, 255)]:
        np.save(path := tmp_path / "x.npy", black + (white - black) * UNIFORM)
        np.testing.assert_allclose(load_data(path).examples, 255 * UNIFORM, atol=0.501)
        assert f"[{black}, {white}], and rounded" in caplog.text
    np.save(path, bright := 0.1 + 0.9 * UNIFORM)
    with pytest.raises(UserError, match=r"data\.pixel_range"):
        load_data(path)
    found = load_data(path, pixel_range=(-1, 1)).examples
    np.testing.assert_allclose(found, 127.5 * (bright + 1), atol=0.501)


def test_two_unnamed_arrays_are_examples_and_labels_only_if_the_second_is_classes(tmp_path):
    np.savez(path := tmp_path / "x.npz", IMAGES, [3, 1, 3, 999])
    examples, labels = load_data(path)
    np.testing.assert_array_equal(examples, IMAGES)
    assert labels.tolist() == [3, 1, 3, 999]
    np.savez(path, IMAGES, IMAGES)
    with pytest.raises(UserError, match="not clear which"):
        load_data(path)


@pytest.mark.parametrize("wrapper", ["", "cifar10-32x32"])
def test_shards_take_their_labels_from_dataset_json(tmp_path, wrapper):
    names = [f"0000{n // 2}/img{n:08}.png" for n in range(4)]
    for name, image in zip(names, IMAGES, strict=True):
        save(tmp_path / wrapper / name, image)

    def read(labels):
        (tmp_path / wrapper / "dataset.json").write_text(json.dumps({"labels": labels}))
        return read_source(tmp_path)

    pairs = list(zip(names, [7, 2, 2, 5], strict=True))
    source = read(pairs[::-1])
    assert (source.train.labels.tolist(), source.label_names) == ([7, 2, 2, 5], ())
    assert read(None).train.labels is None
    assert read([(name, [0.5, 0.25]) for name in names]).train.labels is None
    assert read({"of another tool": 0}).label_names == ("00000", "00001")
    with pytest.raises(UserError, match=r"no label for .*img00000003"):
        read(pairs[:3])


def save_deep_colour(path, pixels):
    """Pillow writes none."""
    height, width, _ = pixels.shape
    rows = [row.astype(">u2").tobytes() for row in pixels]
    if path.suffix == ".ppm":
        return path.write_bytes(f"P6 {width} {height} 65535\n".encode() + b"".join(rows))
    header = struct.pack(">2I5B", width, height, 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(b"\0" + b"\0".join(rows)), b"IEND"]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


@pytest.mark.parametrize("name", ["b.png", "b.ppm"])
def test_deep_colour_is_scaled_to_8_bits_unless_it_would_be_dark(tmp_path, name, caplog):
    save(tmp_path / "a.png", IMAGES[0])
    save_deep_colour(tmp_path / name, IMAGES[1] * np.uint16(257))
    np.testing.assert_array_equal(load_data(tmp_path).examples, IMAGES[:2])
    assert "scaled to 8 bits, 1 in all" in caplog.text
    for gain in (16, 64):
        save_deep_colour(tmp_path / name, IMAGES[1] * np.uint16(gain))
        with pytest.raises(UserError, match="nearly black"):
            load_data(tmp_path)
    with pytest.raises(UserError, match="only the top 8 bits"):
        load_data(tmp_path, pixel_range=(0, 16_383))
    assert load_data(tmp_path, pixel_range=(0, 65_535)).examples[1].max() in (63, 64)


def test_deep_grey_in_a_narrow_band_needs_its_range(tmp_path):
    save(tmp_path / "thermal.png", IMAGES[0, ..., 0] + np.uint16(29_000))
    with pytest.raises(UserError, match=r"from 290\d\d to 292\d\d.*data\.pixel_range"):
        load_data(tmp_path)
    found = load_data(tmp_path, pixel_range=(29_000, 29_255)).examples
    np.testing.assert_array_equal(found, IMAGES[:1, ..., :1])


def test_colours_mean_what_their_profile_says(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # A profile whose first channel is blue, and whose third is red.
    swapped = srgb.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    for name, profile in [("a", srgb), ("b", b"damaged"), ("c", swapped)]:
        save(tmp_path / f"{name}.png", IMAGES[0], icc_profile=profile)
    examples = load_data(tmp_path).examples
    np.testing.assert_array_equal(examples[:2], IMAGES[[0, 0]])
    np.testing.assert_allclose(examples[2].astype(int), IMAGES[0, ..., ::-1], atol=2)


def test_an_animation_is_named(tmp_path, caplog):
    save(tmp_path / "a.png", IMAGES[0], save_all=True, append_images=[Image.fromarray(IMAGES[1])])
    np.testing.assert_array_equal(load_data(tmp_path).examples, IMAGES[:1])
    assert "a.png, give only their first frame" in caplog.text


def test_compare_sees_a_small_column_beside_a_large_one(tmp_path):
    real, same = np.random.default_rng(0).normal([2e-6, 5e5], [2e-7, 5e4], (2, 300, 2))
    for name, rows in [("real", real), ("same", same), ("wrong", same * [1_000, 1])]:
        np.save(tmp_path / name, rows)
    same, wrong = (compare(tmp_path / f"{n}.npy", tmp_path / "real.npy") for n in ("same", "wrong"))
    assert same["precision"] > 0.9
    assert wrong["precision"] == 0
