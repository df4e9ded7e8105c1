import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.data.points.files import read_points
from raytrain.errors import InputError
from raytrain.families.pdmp.family import split_points

POINTS = np.array([[1.0, 7.0], [5.0, 2.0], [3.0, 9.0]])
X, Y = POINTS.T


def save(folder, suffix, content):
    path = folder / f"mes données{suffix}"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif suffix == ".npy":
        np.save(path, content)
    elif suffix == ".npz":
        np.savez(path, **content)
    else:
        pq.write_table(pa.table(content), path)
    return path


@pytest.mark.parametrize(
    ("suffix", "content", "columns"),
    [
        *((".npy", POINTS.astype(kind), None) for kind in ("f2", ">f8", "u1", "i8")),
        (".npy", np.asfortranarray(POINTS), None),
        (".npy", POINTS[:, None], None),
        (".npy", np.rec.fromarrays([X, Y], names="x,y"), None),
        (".npz", {"anything": POINTS}, None),
        (".npz", {"labels": X, "points": POINTS}, None),
        (".npz", {"y": Y, "x": X}, ["x", "y"]),
        (".parquet", {"x": X.astype("i2"), "y": Y.astype("f4")}, None),
        (".parquet", {"embedding": POINTS.tolist()}, None),
        (".parquet", {"name": list("abc"), "y": Y, "x": X}, ["x", "y"]),
    ],
)
def test_layouts(suffix, content, columns, tmp_path):
    np.testing.assert_array_equal(read_points(save(tmp_path, suffix, content), columns), POINTS)


def test_a_pandas_index_is_no_coordinate(tmp_path):
    table = pa.table({"x": X, "y": Y, "row": [4, 9, 2]}, metadata={"pandas": '{"index_columns": ["row"]}'})
    np.testing.assert_array_equal(read_points(save(tmp_path, ".parquet", table)), POINTS)


@pytest.mark.parametrize(
    ("suffix", "content", "columns", "message"),
    [
        (".npy", np.array([{}, {}]), None, "pickled"),
        (".npy", np.zeros((0, 2)), None, "empty"),
        (".npy", POINTS * [1, np.nan], None, "3 NaN"),
        (".npy", POINTS * 1j, None, "real numbers"),
        (".npy", np.zeros((30, 4, 4)), None, r"found \(30, 4, 4\)"),
        (".npz", {"x": X, "y": Y}, None, "found x, y: name those to use"),
        (".npz", {"x": X}, ["z"], "expected z, found x"),
        (".npz", {"x": X, "y": Y[:2]}, ["x", "y"], "one length"),
        (".parquet", b"x,y", None, "expected a Parquet file"),
        (".parquet", {"x": X, "name": list("abc")}, None, r"string in 'name'.*columns=\[x\]"),
        (".parquet", {"x": X, "name": list("abc")}, ["name"], "found string"),
        (".parquet", {"x": [1.0, None]}, None, "1 missing"),
        (".parquet", {"x": [[1.0, None]]}, None, "1 NaN"),
        (".parquet", {"x": [[1.0], [1.0, 2.0]]}, None, "one length"),
        (".xlsx", b"PK", None, "found '.xlsx'"),
    ],
)
def test_refusals(suffix, content, columns, message, tmp_path):
    with pytest.raises(InputError, match=f"données.*{message}"):
        read_points(save(tmp_path, suffix, content), columns)


def test_a_folder_or_a_missing_file_is_refused(tmp_path):
    for path, found in [(tmp_path, "a folder"), (tmp_path / "gone.csv", "nothing")]:
        with pytest.raises(InputError, match=f"found {found}"):
            read_points(path)


@pytest.mark.parametrize(
    ("points", "message"),
    [(POINTS, "at least 20 points"), (np.eye(2, 500), "transpose"), (np.ones((50, 2)), "points that differ")],
)
def test_points_that_cannot_be_split_are_refused(points, message, tmp_path):
    with pytest.raises(InputError, match=message):
        split_points(tmp_path, points)


def test_sorted_points_are_shuffled_and_held_out_splits_are_capped(tmp_path):
    splits = split_points(tmp_path, np.linspace(0, 1, 60_000)[:, None])
    assert [len(points) for points in splits.values()] == [40_000, 10_000, 10_000]
    assert [points.mean() for points in splits.values()] == pytest.approx([0.5] * 3, abs=0.01)
