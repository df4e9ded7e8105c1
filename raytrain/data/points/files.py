"""Reading a file of points: NumPy, Parquet or CSV."""

from pathlib import Path

import numpy as np

from raytrain.data.array_files import checked_suffix, finite_float32, plain_arrays, read_arrays, require_keys
from raytrain.data.points.columns import choose_columns, refuse_row_numbers
from raytrain.data.points.csv_table import DROP_MISSING_HINT, read_csv
from raytrain.errors import InputError, require
from raytrain.output import logger

_PARQUET_SUFFIXES = (".parquet", ".pq")
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


def read_points(
    path: Path, columns: list[str] | None = None, decimal: str | None = None, drop_missing: bool = False
) -> np.ndarray:
    """Finite float64 of shape (points, dim). `drop_missing` leaves out the rows that lack a value."""
    suffix = checked_suffix(path, "points", (".npy", ".npz", *_PARQUET_SUFFIXES, *_TEXT_SUFFIXES))
    if suffix in _TEXT_SUFFIXES:
        named = read_csv(path, columns, decimal, drop_missing)
    elif suffix in _PARQUET_SUFFIXES:
        named = _read_parquet(path, columns, drop_missing)
    else:
        named = _read_numpy(path, columns)
    parts = {name: _as_rows(path, name, array, drop_missing) for name, array in named.items()}
    lengths = {name: len(part) for name, part in parts.items()}
    require(len(set(lengths.values())) == 1, f"{path}: expected arrays of one length, found {lengths}")
    if columns is None and len(parts) > 1:
        refuse_row_numbers(path, parts)
    points = np.hstack(list(parts.values()))
    is_complete = ~np.isnan(points).any(axis=1)
    require(is_complete.any(), f"{path}: expected points, found a missing value in every row")
    if not is_complete.all():
        logger.warning(f"{path}: {(~is_complete).sum()} of {len(points)} rows lack a value and are left out")
    return points[is_complete]


def _as_rows(path: Path, name: str, array: np.ndarray, allow_missing: bool) -> np.ndarray:
    is_missing = np.isnan(array) if array.dtype.kind == "f" else np.False_
    if is_missing.any() and not allow_missing:
        first = tuple(np.argwhere(is_missing)[0].tolist())
        raise InputError(
            f"{path}: expected finite numbers in '{name}', found {is_missing.sum()} NaN, "
            f"the first at {first}: {DROP_MISSING_HINT}"
        )
    finite_float32(path, f"'{name}'", np.where(is_missing, 0, array) if is_missing.any() else array)
    # Three dimensions are allowed, since the published PDMP code stores points as (points, 1, dim).
    require(
        array.ndim in (1, 2) or (array.ndim == 3 and 1 in array.shape[1:]),
        f"{path}: expected '{name}' to have shape (points, coordinates), found {array.shape}",
    )
    return array.reshape(len(array), -1).astype(np.float64)


def _read_numpy(path: Path, columns: list[str] | None) -> dict[str, np.ndarray]:
    arrays = read_arrays(path)
    if columns is None and "points" not in arrays:
        arrays = plain_arrays(arrays)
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


def _read_parquet(path: Path, columns: list[str] | None, allow_missing: bool) -> dict[str, np.ndarray]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read(use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path}: expected a Parquet file, found: {error}") from error
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    non_numeric = {}
    for position, field in enumerate(table.schema):
        kind = getattr(field.type, "value_type", field.type)
        if columns or field.name not in index:
            is_numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
            non_numeric[position] = None if is_numeric else str(field.type)
    named = {}
    for position in choose_columns(path, table.column_names, non_numeric, columns):
        name, column = table.column_names[position], table.column(position)
        require(not non_numeric[position], f"{path}: expected numbers in '{name}', found {column.type}")
        require(
            allow_missing or not column.null_count,
            f"{path}: expected numbers in '{name}', found {column.null_count} missing: {DROP_MISSING_HINT}",
        )
        try:
            named[name] = np.array(column.to_pylist(), dtype=np.float64)
        except ValueError as error:
            raise InputError(f"{path}: expected lists of one length in '{name}', found several") from error
    return named
