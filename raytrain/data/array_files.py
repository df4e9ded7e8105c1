"""Reading users' array files. Nothing is unpickled, and every refusal names the file."""

import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.errors import InputError, import_extra, require


def checked_suffix(path: Path, content: str, suffixes: Collection[str]) -> str:
    """The suffix, in lower case, of a file that must exist and have one of `suffixes`."""
    require(
        path.is_file(),
        f"{path}: expected a file of {content}, found {'a folder' if path.is_dir() else 'nothing'}",
    )
    suffix = path.suffix.lower()
    require(suffix in suffixes, f"{path}: expected a name ending in {', '.join(suffixes)}, found '{suffix}'")
    return suffix


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an npz file by name, or the one array of an npy file under the file's stem.

    An array of Python objects is replaced by an empty one, so that it is refused only if it is used.
    """
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {path.stem: loaded}
        with loaded:
            arrays = {name: _array_in(loaded, name) for name in loaded.files}
        if arrays and not plain_arrays(arrays):
            raise ValueError("all are pickled")
        return arrays
    except (ValueError, OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        found = "pickled Python objects or no NumPy data" if "pickle" in str(error) else error
        raise InputError(f"{path}: expected an npy or npz file of plain arrays, found: {found}") from error


def _array_in(archive: Any, name: str) -> np.ndarray:
    try:
        return archive[name]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        return np.empty((), object)


def plain_arrays(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if not array.dtype.hasobject}


@contextmanager
def open_hdf5(path: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5")
    try:
        file = h5py.File(path, "r")
    except OSError as error:
        raise InputError(f"{path}: expected an HDF5 or NetCDF-4 file, but {error}") from error
    with file:
        yield file


def require_keys(path: Path, found: Collection[str], *expected: str) -> None:
    missing = [key for key in expected if key not in found]
    require(not missing, f"{path}: expected {', '.join(missing)}, found {', '.join(found) or 'nothing'}")


def finite_float32(path: Path, name: str, array: np.ndarray) -> np.ndarray:
    """An array of any real type as float32. Empty arrays, NaN and infinity are refused."""
    require(
        not array.dtype.hasobject, f"{path}: expected plain numbers in {name}, found pickled Python objects"
    )
    require(array.dtype.kind in "fiub", f"{path}: expected real numbers in {name}, found {array.dtype}")
    require(array.size, f"{path}: expected data in {name}, found an empty array of shape {array.shape}")
    with np.errstate(over="ignore"):
        values = np.ascontiguousarray(array, dtype=np.float32)
    bad = ~np.isfinite(values)
    if bad.any():
        first = tuple(int(index) for index in np.unravel_index(bad.argmax(), bad.shape))
        raise InputError(
            f"{path}: expected finite numbers in {name}, found {bad.sum()} NaN or infinite, "
            f"the first at {first}"
        )
    return values
