"""Reading the patched NetCDF-4 simulations, and writing predictions."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.toolkit import InputError, finite_float32, import_extra, open_hdf5, require, require_keys

from .settings import LEVELS

_FIELDS = ("SDF", "u", "v")
# NetCDF leaves this value in floats that were never written.
_UNWRITTEN = 9.969209968386869e36


def read_simulation(path: Path, with_flow: bool = True) -> dict[str, Tensor]:
    """`sdf0` to `sdf2` of shape (1, H, W), and `flow0` to `flow2` of shape (2, H, W)."""
    names = _FIELDS if with_flow else _FIELDS[:1]
    with open_hdf5(path) as file:
        require_keys(path, list(file), *(f"{name}_lv{level}" for level in LEVELS for name in names))
        levels = [[_read_field(path, file, name, level) for name in names] for level in LEVELS]
    rows, columns = levels[0][0].shape
    item = {}
    for level, fields in enumerate(levels):
        expected = (rows << level, columns << level)
        for name, field in zip(names, fields, strict=True):
            require(
                field.shape == expected,
                f"{path}: expected {name}_lv{level} to cover {expected} cells, since each level doubles "
                f"the one before, found {field.shape}",
            )
        item[f"sdf{level}"] = torch.from_numpy(fields[0][None])
        if with_flow:
            item[f"flow{level}"] = torch.from_numpy(np.stack(fields[1:]))
    return item


def _read_field(path: Path, file: Any, field: str, level: int) -> np.ndarray:
    name, patches = f"{field}_lv{level}", 2**level
    variable = file[name]
    shape = getattr(variable, "shape", None) or ()
    require(
        len(shape) in (2, 4),
        f"{path}: expected {name} on (patch_y, patch_x, y, x) or on (y, x), found shape {shape}",
    )
    values = _unpacked(path, name, variable).transpose(_axis_order(path, name, variable))
    if values.ndim == 2:
        return np.ascontiguousarray(values)
    require(
        values.shape[:2] == (patches, patches),
        f"{path}: expected {name} to start with {patches} x {patches} patches, found shape {values.shape}",
    )
    return np.ascontiguousarray(values.swapaxes(1, 2).reshape(patches * values.shape[2], -1))


def _axis_order(path: Path, name: str, variable: Any) -> list[int]:
    """Dimension names decide the order. Plain HDF5 has none, and is taken to have the usual one."""
    expected = ["patch_y", "patch_x", "y", "x"][-variable.ndim :]
    names = [Path(dimension[0].name).name for dimension in variable.dims if len(dimension)]
    if not names:
        return list(range(variable.ndim))
    found = [dimension.lower().split("_lv")[0] for dimension in names]
    require(
        sorted(found) == sorted(expected),
        f"{path}: expected {name} on dimensions {', '.join(expected)}, each with or without _lvN, "
        f"found {', '.join(names)}",
    )
    return [found.index(dimension) for dimension in expected]


def _unpacked(path: Path, name: str, variable: Any) -> np.ndarray:
    """The values that a NetCDF library would give: h5py applies neither packing nor fill values."""
    try:
        stored, attributes = variable[()], variable.attrs
    except OSError as error:
        raise InputError(f"{path}: expected readable data in {name}, but {error}") from error
    missing = finite_float32(path, name, stored) == np.float32(_UNWRITTEN)
    for key in ("_FillValue", "missing_value"):
        if key in attributes:
            missing |= np.isin(stored, attributes[key])
    require(
        not missing.any(), f"{path}: expected a value in every cell of {name}, found {missing.sum()} missing"
    )
    # The classic format has only signed types, and this attribute says how to read their bits.
    if stored.dtype.kind in "iu" and "_Unsigned" in attributes:
        kind = "u" if "true" in str(attributes["_Unsigned"]).lower() else "i"
        stored = stored.astype(f"{kind}{stored.itemsize}")
    if "scale_factor" in attributes or "add_offset" in attributes:
        scale, offset = attributes.get("scale_factor", 1.0), attributes.get("add_offset", 0.0)
        return (stored * scale + offset).astype(np.float32)
    return stored.astype(np.float32)


def write_prediction(path: Path, sdf: Tensor, flow: Tensor | None, predicted: Tensor) -> None:
    """Fields of shape (1, H, W), (2, H, W) and (2, H, W), in physical units."""
    h5netcdf = import_extra("h5netcdf", "hdf5")
    path.parent.mkdir(parents=True, exist_ok=True)
    known = sdf if flow is None else torch.cat([sdf, flow])
    fields = torch.cat([known, predicted]).cpu().numpy()
    with h5netcdf.File(path, "w") as file:
        file.dimensions = {"y": fields.shape[1], "x": fields.shape[2]}
        for name, size in zip("yx", fields.shape[1:], strict=True):
            file.create_variable(name, (name,), data=np.arange(size))
        for name, field in zip((*_FIELDS[: len(known)], "u_hat", "v_hat"), fields, strict=True):
            file.create_variable(name, ("y", "x"), data=field)
