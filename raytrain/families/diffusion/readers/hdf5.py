"""Real or complex arrays in HDF5 files. No file stays open."""

from pathlib import Path
from typing import Any

import numpy as np

from raytrain.toolkit import InputError, open_hdf5, require, require_keys


def _holds_pairs(array: Any) -> bool:
    """Complex numbers are often stored as a last axis of real and imaginary parts."""
    return array.dtype.kind in "fiu" and array.ndim > 3 and array.shape[-1] == 2


def shape_of(path: Path, key: str) -> tuple[int, ...]:
    """An array's shape in real or complex numbers."""
    with open_hdf5(path) as file:
        if key not in file:
            require_keys(path, list(file), key)
        array = file[key]
        require(getattr(array, "shape", None), f"{path}: expected an array in {key}, found {array}")
        return array.shape[:-1] if _holds_pairs(array) else array.shape


def values_of(path: Path, key: str, index: tuple[slice, ...]) -> np.ndarray:
    with open_hdf5(path) as file:
        try:
            values = file[key][index]
        except OSError as error:
            raise InputError(f"{path}: expected readable data in {key}, but {error}") from error
    return values[..., 0] + 1j * values[..., 1] if _holds_pairs(values) else values
