import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain.data.points.files import read_points
from raytrain.errors import InputError

POINTS = [[1.5, -2.25], [1234.5, 0.75], [-0.5, 8.5]]
BODY = "1.5,-2.25\n1234.5,0.75\n-0.5,8.5\n"
EUROPEAN = BODY.replace(",", ";").replace(".", ",")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "mes données.CSV"

    def read_content(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_points(path, **options).tolist()

    return read_content


SAME_POINTS = {
    "bare": BODY,
    "header": "x,y\n" + BODY,
    "title": "Survey 2024\n\nx,y\n" + BODY,
    "title without header": "Survey 2024\n" + BODY,
    "padded title": "Survey;\n;\nx;y\n" + EUROPEAN,
    "units": "x,y\nm,km\n" + BODY,
    "decimal commas": EUROPEAN,
    "bom": "\ufeff" + BODY,
    "utf-16": ("x\ty\n" + BODY.replace(",", "\t")).encode("utf-16"),
    "windows": ("sep=;\nLänge;Höhe\n" + EUROPEAN).replace("\n", "\r\n").encode("cp1252"),
    "old mac": BODY.replace("\n", "\r"),
    "blank lines": "\n" + BODY.replace("\n", "\n \n"),
    "trailing commas": ("x,y\n" + BODY).replace("\n", ",\n"),
    "aligned": "  1.5   -2.25\n1234.5 0.75\n -0.5  8.5",
    "quoted decimal commas": 'x,y\n"1,5","-2,25"\n"1.234,5","0,75"\n"-0,5","8,5"',
    "thousands": 'x,y\n1.5,\u22122.25\n"1,234.5",.75\n-5e-1,+8.5',
    "comments": "# x y\n# 1,2\n" + BODY + "# 3.5,4.5\n",
    "repeated header": "x,y\n1.5,-2.25\nx,y\n1234.5,0.75\n-0.5,8.5",
    "pandas index": ",x,y\n0,1.5,-2.25\n7,1234.5,0.75\n2,-0.5,8.5",
    "pandas bare array": "0,1\n" + BODY,
    "r row names": '"x" "y"\n"1" 1.5 -2.25\n"2" 1234.5 0.75\n"3" -0.5 8.5',
}


@pytest.mark.parametrize("form", SAME_POINTS)
def test_forms_of_one_table(form, read):
    assert read(SAME_POINTS[form]) == POINTS


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ('name,y,X\n"Orly, Paris",2.5,1\n"#7",4.5,3', {"columns": ["x", "y"]}, [[1, 2.5], [3, 4.5]]),
        ("# a,b\n1.5,2.5\n3.5,4.5", {"columns": ["b"]}, [[2.5], [4.5]]),
        ("1.5,2.5\n3.5,4.5", {"columns": ["column_2"]}, [[2.5], [4.5]]),
        ("1.234;2.345\n3.456;4.567", {"decimal": "comma"}, [[1234, 2345], [3456, 4567]]),
        ("1.234;2.345\n3.456;4.567", {"decimal": "point"}, [[1.234, 2.345], [3.456, 4.567]]),
        ("3,25\n4,75", {"decimal": "comma"}, [[3.25], [4.75]]),
        ("3,25\n4,75", {"decimal": "point"}, [[3, 25], [4, 75]]),
        ("3,05\n4,75", {}, [[3.05], [4.75]]),
        ("x,y\n3,25\n4,75", {}, [[3, 25], [4, 75]]),
        ("1;2\n7;5", {}, [[1, 2], [7, 5]]),
    ],
)
def test_columns_and_decimal_marks(content, options, expected, read):
    assert read(content, **options) == expected


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        ("", ["rows", "none"]),
        ("x,y\n", ["text", "x | y"]),
        (b"PK\x03\x04\0\0", ["binary"]),
        ("NaN,NaN\n" + BODY, ["line 1", "'column_1'", "'NaN'", "data.drop_missing"]),
        ("x,y\n" + BODY + "inf,1\n", ["line 5", "'x'", "'inf'", "data.drop_missing"]),
        ("x,y\n#N/A,1\n" + BODY, ["line 2", "'x'", "'#N/A'", "data.drop_missing"]),
        ("x,y\n1.5,\n" + BODY, ["line 2", "'y'", "empty", "data.drop_missing"]),
        ("x,y\n~1.5,~2.5\n" + BODY, ["line 2", "'x'", "'~1.5'"]),
        (BODY + "1e999,1\n", ["'column_1'", "infinite"]),
        (BODY + "1.5\n", ["line 4", "2 cells", "'1.5'"]),
        ("x,y\n1,5,2,25\n3,5,4,75", ["line 1", "header", "4 names"]),
        ("x;y\n1,5;2,5\n3.5;4,5", ["line 3", "'x'", "comma", "'3.5'"]),
        ("1.234;2.345\n3.456;4.567", ["'1.234'", "data.decimal"]),
        ("3,25\n4,75", ["'3,25'", "columns", "data.decimal"]),
        ("2019,2020\n" + BODY, ["line 1", "2019 | 2020", "header"]),
        ("0;1\n1;1\n1;0", ["line 1", "0 | 1", "header"]),
        ("name,x,y\nOrly,1.5,2.5\nBari,3.5,4.5", ["'Orly'", "data.columns=[x,y]"]),
        ("name,x\nOrly,1.5\n#7 Bari,3.5\nGraz,4.5", ["line 3", "'#7 Bari'"]),
        ("id,x\n1,1.5\n2,0.5\n3,4.5", ["'id'", "data.columns=[x]"]),
        ("x,y\n" + BODY + "Total,7\n", ["line 5", "'Total'"]),
    ],
)
def test_refusals_name_the_file_and_the_cause(content, facts, read):
    with pytest.raises(InputError, match="données") as caught:
        read(content)
    assert [fact for fact in facts if fact not in str(caught.value)] == []


def test_a_misspelt_column_gets_a_suggestion(read):
    with pytest.raises(InputError, match=r"'hieght'.*'height'"):
        read("width,height\n" + BODY, columns=["hieght"])


@settings(derandomize=True, deadline=None, database=None)
@given(
    shape=st.tuples(st.integers(4, 12), st.integers(1, 4)),
    seed=st.integers(0, 99),
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", " ,", "|."]),
    spelling=st.sampled_from([".0f", ".2f", ".3f", ".6e"]),
    titled=st.booleans(),
    named=st.booleans(),
)
def test_a_table_is_read_right_or_called_ambiguous(shape, seed, marks, spelling, titled, named, read):
    separator, decimal = marks
    cells = [[format(x, spelling) for x in row] for row in 100 * np.random.RandomState(seed).randn(*shape)]
    lines = ["Survey"] * titled + [separator.join("wxyz"[: shape[1]])] * named
    lines += [separator.join(cell.replace(".", decimal) for cell in row) for row in cells]
    try:
        points = read("\n".join(lines))
    except InputError as error:
        assert "data.decimal" in str(error)
        points = read("\n".join(lines), decimal="point" if decimal == "." else "comma")
    assert points == [list(map(float, row)) for row in cells]
