"""Reading a file of points, and splitting them."""

from pathlib import Path

import numpy as np

from raytrain.errors import InputError, require
from raytrain.families.files import NUMPY_SUFFIXES, checked_suffix, finite_float32, read_arrays, require_keys
from raytrain.families.pdmp.readers.columns import choose_columns, refuse_row_numbers
from raytrain.families.pdmp.readers.csv_table import read_csv

_MIN_POINTS = 20
_HELD_OUT_SHARE = 0.2
# The MMD's cost grows with the square of this.
_MAX_HELD_OUT = 10_000
_PARQUET_SUFFIXES = (".parquet", ".pq")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


def read_points(path: Path, columns: list[str] | None = None, decimal: str | None = None) -> np.ndarray:
    """Finite float64 of shape (points, dim)."""
    suffix = checked_suffix(path, "points", (*NUMPY_SUFFIXES, *_PARQUET_SUFFIXES, *_TEXT_SUFFIXES))
    if suffix in _TEXT_SUFFIXES:
        named = read_csv(path, columns, decimal)
    elif suffix in _PARQUET_SUFFIXES:
        named = _read_parquet(path, columns)
    else:
        named = _read_numpy(path, columns)
    parts = {name: _as_rows(path, name, array) for name, array in named.items()}
    lengths = {name: len(part) for name, part in parts.items()}
    require(len(set(lengths.values())) == 1, f"{path}: expected arrays of one length, found {lengths}")
    if columns is None and len(parts) > 1:
        refuse_row_numbers(path, parts)
    return np.hstack(list(parts.values()))


def split_points(path: Path, points: np.ndarray) -> dict[str, np.ndarray]:
    """val and test have one size, because the MMD's floor depends on it."""
    count, dim = points.shape
    hint = " (transpose the data if each column is a point)" if dim > count else ""
    require(
        count >= max(_MIN_POINTS, dim),
        f"{path}: expected at least {max(_MIN_POINTS, dim)} points, one a row, "
        f"found {count} of {dim} coordinates{hint}",
    )
    size = min(round(count * _HELD_OUT_SHARE), _MAX_HELD_OUT)
    # Unlike default_rng, RandomState promises the same stream in every NumPy release.
    shuffled = points[np.random.RandomState(0).permutation(count)]
    splits = {"train": shuffled[2 * size :], "val": shuffled[:size], "test": shuffled[size : 2 * size]}
    for name, part in splits.items():
        require(np.ptp(part, axis=0).any(), f"{path}: expected points that differ, found all of {name} equal")
    return splits


def _as_rows(path: Path, name: str, array: np.ndarray) -> np.ndarray:
    finite_float32(path, f"'{name}'", array)
    # The published code keeps points as (points, 1, dim).
    require(
        array.ndim in (1, 2) or (array.ndim == 3 and 1 in array.shape[1:]),
        f"{path}: expected '{name}' to have shape (points, coordinates), found {array.shape}",
    )
    return array.reshape(len(array), -1).astype(np.float64)


def _read_numpy(path: Path, columns: list[str] | None) -> dict[str, np.ndarray]:
    arrays = read_arrays(path)
    if len(arrays) == 1 and (records := next(iter(arrays.values()))).dtype.names:
        arrays = {name: records[name] for name in records.dtype.names}
    elif columns is None and "points" in arrays:
        columns = ["points"]
    elif columns is None:
        require(
            len(arrays) == 1,
            f"{path}: expected one array, or one named points, found {', '.join(arrays) or 'none'}: "
            "name those to use in data.columns",
        )
    require_keys(path, arrays, *columns or ())
    return {name: arrays[name] for name in columns or arrays}


def _read_parquet(path: Path, columns: list[str] | None) -> dict[str, np.ndarray]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: expected a Parquet file, found: {error}") from error
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    objections = {}
    for position, field in enumerate(table.schema):
        kind = getattr(field.type, "value_type", field.type)
        if columns or field.name not in index:
            is_numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
            objections[position] = None if is_numeric else str(field.type)
    named = {}
    for position in choose_columns(path, table.column_names, objections, columns):
        name, column = table.column_names[position], table.column(position)
        require(not objections[position], f"{path}: expected numbers in '{name}', found {column.type}")
        require(
            not column.null_count, f"{path}: expected numbers in '{name}', found {column.null_count} missing"
        )
        try:
            named[name] = np.array(column.to_pylist(), dtype=np.float64)
        except ValueError as error:
            raise InputError(f"{path}: expected lists of one length in '{name}', found several") from error
    return named
