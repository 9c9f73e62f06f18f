import csv
import io

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mmjax import UserError, compare, load_data
from mmjax.data.sources import read_source
from mmjax.storage.samples import write_csv, write_npz

NAMES = ("Größe", "mass (µg)")
VALUES = np.array([[1.5, -1200], [0.25, 3], [7, 1234567.5]], np.float32)
CLEAN = "Größe,mass (µg)\n1.5,-1200\n0.25,3\n7,1234567.5\n"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_source(path, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", " , ").rstrip(),
        CLEAN.replace("\n", ",\n"),
        f"Measurements of May,\n,\n{CLEAN},\n\n",
        f"sep=,\n# {CLEAN}",
        f"Instrument,Cary 60\nOperator,Jo\n\n{CLEAN}",
        f"# Made, by hand\n{CLEAN}",
        "Größe\tmass (µg)\n1\t1.5\t-1200\n2\t0.25\t3\n3\t7\t1234567.5\n",
        ",Größe,mass (µg)\nTP53|7157,1.5,-1200\nA|1,0.25,3\nB|2,7,1234567.5\n",
        "Größe;mass (µg)\n1,5;-1.200\n\n0,25;3\n7;1.234.567,5\n",
        "Größe;mass (µg)\n1,5;\u22121\u202f200\n25 %;3 €\n7;1 234 567,5\n",
        '"Größe","mass (µg)"\n$1.50,"(1,200)"\n25%,+3\n7.0E+00,"1,234,567.5"\n',
        ",Größe,mass (µg)\n0,1.5,-1200\n1,0.25,3\n2,7,1234567.5\n",
    ],
)
def test_a_table_as_programs_save_it_reads_as_the_clean_one(read, content):
    source = read(content)
    np.testing.assert_array_equal(source.train.examples, VALUES, strict=True)
    assert source.columns == NAMES


def test_labels_in_any_script_stay_as_they_are(read):
    labels = read("x,y\n1.5,细胞产生\n2.5,T\xa0cell\n", label_column="y").train.labels
    assert labels.tolist() == ["细胞产生", "T cell"]


def test_a_workbook_and_numpys_text_read_the_same(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Title"], [], NAMES, *VALUES.tolist()):
        book.active.append(row)
    book.save(tmp_path / "x.xlsx")
    np.savetxt(tmp_path / "x.txt", VALUES, header="a b")
    np.savetxt(tmp_path / "x.csv", VALUES, delimiter=",")
    for name, columns in [("x.xlsx", NAMES), ("x.txt", ("a", "b")), ("x.csv", ())]:
        source = read_source(tmp_path / name, decimal="comma" * (name != "x.txt"))
        np.testing.assert_array_equal(source.train.examples, VALUES)
        assert source.columns == columns
    book.create_sheet().append([1, 2])
    book.save(tmp_path / "x.xlsx")
    with pytest.raises(UserError, match="2 sheets"):
        load_data(tmp_path / "x.xlsx")


def test_ids_are_left_out_and_labels_kept_by_name_or_number(read):
    text = "id,a,type,b\n7,1.5,T cell,2\n8,2.5,B cell,1\n9,0.5,T cell,4\n"
    for options in (
        {"id_columns": "ID", "label_column": "Type"},
        {"id_columns": [1], "label_column": 3},
    ):
        (examples, labels), _, columns, *_ = read(text, **options)
        assert (examples.tolist(), columns) == ([[1.5, 2], [2.5, 1], [0.5, 4]], ("a", "b"))
        assert labels.tolist() == ["T cell", "B cell", "T cell"]
        assert read(text, **options, columns=columns).train.labels.tolist() == labels.tolist()
    assert read(text, columns=("b", "a")).train.examples[0].tolist() == [2, 1.5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1.5,2\n\n3,two\n4,5\n", "line 4 has 'two' in column 'b'"),
        ("a,b\n1.5,2\n3,inf\n4,5\n", "line 3 has 'inf'"),
        ("k,a,b\n" + "u,1.5,2\n" * 4 + "Source: us,,\n", "line 6 has 'Source: us' and no numbers"),
        ("k,a,b\n" + "u,1.5,2\n" * 4 + "Total,,9\n", "line 6, 'Total', is not an example"),
        ("k,a,b\n" + "u,1.5,2\n" * 4 + ",,8\n", "line 6 is the total"),
        ("k,a\n" + "Elm,1.5\nelm,2\n" * 2, "column 'k'.*'Elm' and 'elm' may be one"),
        ("k,a\n" + "u,1.5\n" * 4 + "#REF!,2\n", "line 6 has '#REF!'"),
        ("k,a\n" + ("u,1.5\n" * 4 + "Subtotal,6\n") * 2 + "u,2\n", "line 6, 'Subtotal', is not"),
        ("k,a\n" + "u,1.5\n" * 4 + "Mean,1.5\nN,4\n", "line 6, 'Mean', is not"),
        ("k,a\n" + "u,1.5\n" * 4 + "Source: us,\n", "line 6 has 'Source: us'"),
        ("a,note\n" + "1.5,\n" * 9 + "2,call Jo\n3,late\n", "'note' is not numbers"),
        ("a,b,\n1.5,2,\n3,1,mean\n2,5,\n", "column 3 has no name"),
        ("a,b\n" + "1,-\n" * 30 + "2,1.5\n3,2.5\n", "line 2 has '-'"),
        ("k,a\nu,v\nu,v\n", "no column of numbers.*data.header"),
        ("a,b\ncm,kg\n3,2\n4,5\n", "line 2 has 'cm'"),
        ("a,b\n1.5,2\n3,1e99\n", "too large"),
        ("a,b\n1.5,2\n3,4,5\n4,5\n", "line 3.*3 cells"),
        ("a,b,c\n1.5,2\n3,4\n", "more columns"),
        ("name,b\nx,2\ny,3\n", "'name' is not numbers.*id_columns.*label_column"),
        ("day,b\n2024-01-02,2\n2024-01-03,3\n", "'day' is not numbers"),
        ("cell_id,b\n1,2.5\n2,3\n", "'cell_id' looks like ids"),
        ("a,b\n1,2\n2,3\n4,1\n7,6\n", "line 5 is the total"),
        ('a,b\n"1,234",2\n"5,678",3\n', "1,234.*data.decimal"),
        ("a;b\n1.234;2\n5.678;3\n", "1.234.*data.decimal"),
        ("2019,2020\n1.5,0.5\n2.5,1.5\n", "line 1 may be.*data.header"),
        ("value\n1,5\n2,25\n3,5\n", "line 1 doesn't name"),
        ("36,6\n37,0\n-3,2\n", "commas may be decimal.*data.decimal"),
        ("2019,2020,2021\n1,5,9\n7,3,4\n", "line 1 may be"),
        ("4000,3998,3996\n1,5,8\n7,3,4\n", "line 1 may be"),
        ("1.125 2\n#9.5 9.5\n3 4\n5 1\n", "line 2 has '#9.5'"),
        (",a,b\nx,1,2\ny,2,5\nMean,1.5,3.5\n", "line 4, 'Mean', is not an example"),
        (',a\nx,1\n"big,2\ny,3\nz",4\nw,5\n', "quote in line 3"),
        ("a,b\n", "no column of numbers"),
        ("", "no column of numbers"),
    ],
)
def test_what_is_wrong_or_unclear_is_named(read, content, message):
    with pytest.raises(UserError, match=rf"table\.csv.*{message}"):
        read(content)


def test_the_setting_that_a_message_names_decides(read):
    assert read('a\n"1,234"\n', decimal="comma").train.examples == pytest.approx(1.234)
    assert read('a\n"1,234"\n', decimal="point").train.examples == 1234
    assert read("mass\n1,5\n2,25\n", decimal="comma").train.examples.tolist() == [[1.5], [2.25]]
    assert read("7,5\n2,05\n", decimal="comma").train.examples[:, 0] == pytest.approx([7.5, 2.05])
    assert read("7,5\n2,01\n", decimal="point").train.examples.tolist() == [[7, 5], [2, 1]]
    assert read("7,5\t2,05\n3,25\t1,75\n").train.examples.shape == (2, 2)
    assert read("a,b\n1.234,2\n", decimal="comma").train.examples[0, 0] == pytest.approx(1.234)
    assert read(",0\n0,0.5\n1,0.25\n").train.examples.tolist() == [[0.5], [0.25]]
    years = "2019,2020\n1.5,0.5\n2.5,1.5\n"
    assert read(years, header="yes").columns == ("2019", "2020")
    assert len(read(years, header="no").train.examples) == 3
    assert read("0,1\n1.5,0.5\n2.5,1.5\n").columns == ("0", "1")


@given(
    st.lists(st.text("=+-@'\",;\tab é", max_size=4).map("{}x".format), min_size=1, max_size=4),
    st.data(),
)
def test_written_samples_read_back_and_no_name_is_a_formula(tmp_path_factory, names, data):
    names = [name.strip(' \t"') for name in names]
    finite = st.floats(width=32, allow_nan=False, allow_infinity=False)
    rows = data.draw(arrays(np.float32, (3, len(names)), elements=finite))
    write_csv(path := tmp_path_factory.mktemp("csv") / "x.csv", [rows], len(rows), names)
    header = next(csv.reader(io.StringIO(path.read_text())))
    assert not any(cell.startswith(tuple("=+-@")) for cell in header)
    source = read_source(path)
    np.testing.assert_array_equal(source.train.examples, rows)
    assert source.columns == tuple(names)


def test_compare_reads_both_sides_alike_and_finds_columns_by_name(tmp_path):
    rows = np.float32(np.random.default_rng(0).integers(1_000, 9_999, (20, 2)) * [1e-3, 1])
    lines = (f"r{n}\t{b:.0f}\t{a:.3f}".replace(".", ",") for n, (a, b) in enumerate(rows))
    (table := tmp_path / "real.tsv").write_text("\n".join(["id\tb\ta", *lines]))
    write_csv(tmp_path / "x.csv", [rows], len(rows), ("a", "b"))
    write_npz(tmp_path / "x.npz", [rows], len(rows), ("a", "b"))
    for samples in (table, tmp_path / "x.csv", tmp_path / "x.npz"):
        assert compare(samples, table, id_columns="id", decimal="comma")["fd"] < 1e-3
    with pytest.raises(UserError, match="are for tables"):
        load_data(tmp_path / "x.npz", id_columns=[1])
    with pytest.raises(UserError, match="Unknown option 'imagesize'"):
        load_data(table, imagesize=3)


@pytest.mark.parametrize("empty", ["", "NA", "n/a", "NaN", "?"])
def test_text_is_categories_and_a_missing_number_is_nan(read, empty):
    source = read("a;kind;b\n" + f"{empty};x y;1,5\n2;None;{empty}\n3;;2\n4;x  y;3\n" * 2)
    assert source.categories == ((), ("None", "x y"), ())
    expected = [[np.nan, 1, 1.5], [2, 0, np.nan], [3, np.nan, 2], [4, 1, 3]]
    np.testing.assert_array_equal(source.train.examples, expected * 2)


def test_a_workbooks_empty_cells_text_and_flags_read_as_its_csvs(read, tmp_path):
    book, rows = openpyxl.Workbook(), [[1.5, "u", True], [None, None, False], [2, "u", True]] * 2
    for row in (["a", "b", "c"], *rows):
        book.active.append(row)
    book.save(tmp_path / "x.xlsx")
    ours, theirs = (
        read_source(tmp_path / "x.xlsx"),
        read("a,b,c\n" + "1.5,u,True\n,,False\n2,u,True\n" * 2),
    )
    np.testing.assert_array_equal(ours.train.examples, theirs.train.examples)
    assert ours.categories == theirs.categories == ((), ("u",), ("False", "True"))


def test_numbers_named_as_categories_keep_their_text_and_a_second_source_their_indices(read):
    first = read("zip,a\n02134,1.5\n-1,2\n", category_columns="zip")
    assert first.categories == (("-1", "02134"), ())
    second = read("a,zip\n1,02134\n2,0\n", columns=first.columns, categories=first.categories)
    assert second.train.examples.tolist() == [[1, 1], [2, 2]]
    assert read("u,v\nx,y\nx,y\n", header="yes").categories == (("x",), ("y",))


def test_no_sparse_row_is_lost_or_taken_for_a_header(read):
    assert len(read("1.5,2.5,,,\n" * 2 + "1,7,3,4,2\n" * 6, header="no").train.examples) == 8
    assert read(",a,b\nr0,P,x\nr1,P,x\n", header="yes").columns == ("a", "b")
    assert read("P,x\nP,x\n", header="no").train.examples.shape == (2, 2)
    assert read("k,a,b\n" + "u,1.5,2\n" * 4 + "u,,\n").train.examples.shape == (5, 3)
    assert read("Na,K\n1.5,2\n3,1\n").columns == ("Na", "K")


def test_a_merged_cell_holds_its_value_in_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in (["dose", "mass"], [5, 1.5], [None, 2.5], [7, 3.5], [None, 0.5]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.save(tmp_path / "x.xlsx")
    np.testing.assert_array_equal(load_data(tmp_path / "x.xlsx").examples[:, 0], [5, 5, 7, np.nan])
