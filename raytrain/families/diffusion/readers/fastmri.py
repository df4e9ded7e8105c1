"""fastMRI-style HDF5 volumes: a stored reconstruction, or k-space combined with coil sensitivities."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.toolkit import InputError, finite_float32, open_hdf5, require, require_keys

from ..settings import DiffusionDataConfig
from ..stacks import Stack, as_channels, energy, scaled_volume, stack_of

SENSITIVITY_SUFFIX = "_sensmap.h5"
# In order of preference: only the first keeps the phase.
_RECONSTRUCTIONS = ("reconstruction_mvue", "reconstruction_rss", "reconstruction_esc")
# The orders in which sensitivity maps may hold the axes (slices, coils, H, W).
_COILS_SECOND, _COILS_LAST, _COILS_FIRST = (0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3)


def read(path: Path, data: DiffusionDataConfig) -> Stack:
    with open_hdf5(path) as file:
        keys = list(file)
    key = data.key or next((key for key in _RECONSTRUCTIONS if key in keys), None)
    require(
        key or data.sensitivity_path,
        f"{path}: expected one of {', '.join(_RECONSTRUCTIONS)}, or data.key to name the images, or "
        f"data.sensitivity_path to combine kspace, found {', '.join(keys) or 'nothing'}",
    )
    stored_shape = _shape(path, key) if key else None
    if data.sensitivity_path:
        stack = _combined(path, data.sensitivity_path, data.channels_last)
    else:
        assert key and stored_shape
        require(
            len(stored_shape) == 3,
            f"{path}: expected {key} as (slices, H, W) or (slices, H, W, 2), found shape {stored_shape}",
        )
        stack = stack_of(path, partial(_stored_slices, path, key), stored_shape[0])
    total = _kspace_energy(path) if "kspace" in keys else energy(stack)
    return scaled_volume(stack, total, int(np.prod(stored_shape)) if stored_shape else None)


def combine_coils(kspace: np.ndarray, sensitivities: np.ndarray) -> np.ndarray:
    """Two arrays (N, coils, H, W) to complex images (N, H, W), by the centred orthonormal inverse FFT."""
    axes = (-2, -1)
    coil_images = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, axes), norm="ortho"), axes)
    return (sensitivities.conj() * coil_images).sum(axis=1)


def _holds_pairs(array: Any) -> bool:
    """Complex numbers are often stored as a last axis of real and imaginary parts."""
    return array.dtype.kind in "fiu" and array.ndim > 3 and array.shape[-1] == 2


def _shape(path: Path, key: str) -> tuple[int, ...]:
    """An array's shape in real or complex numbers."""
    with open_hdf5(path) as file:
        if key not in file:
            require_keys(path, list(file), key)
        array = file[key]
        require(getattr(array, "shape", None), f"{path}: expected an array in {key}, found {array}")
        return array.shape[:-1] if _holds_pairs(array) else array.shape


def _values(path: Path, key: str, index: tuple[slice, ...]) -> np.ndarray:
    with open_hdf5(path) as file:
        try:
            values = file[key][index]
        except OSError as error:
            raise InputError(f"{path}: expected readable data in {key}, but {error}") from error
    return values[..., 0] + 1j * values[..., 1] if _holds_pairs(values) else values


def _stored_slices(path: Path, key: str, rows: slice) -> np.ndarray:
    return as_channels(_values(path, key, (rows,)))


def _kspace_energy(path: Path) -> float:
    total = 0.0
    for row in range(_shape(path, "kspace")[0]):
        parts = as_channels(_values(path, "kspace", (slice(row, row + 1),)))
        total += np.square(finite_float32(path, f"slice {row} of kspace", parts), dtype=np.float64).sum()
    return float(total)


def _combined(path: Path, sensitivity_path: Path, channels_last: bool | None) -> Stack:
    maps = sensitivity_path / (path.stem + SENSITIVITY_SUFFIX)
    require(maps.is_file(), f"{path}: expected its coil sensitivities in {maps}, found no such file")
    shape, maps_shape = _shape(path, "kspace"), _shape(maps, "sens_maps")
    require(len(shape) == 4, f"{path}: expected kspace as (slices, coils, H, W), found shape {shape}")
    fitting = [
        order
        for order in (_COILS_SECOND, _COILS_LAST, _COILS_FIRST)
        if tuple(shape[axis] for axis in order) == maps_shape
        and channels_last in (None, order == _COILS_LAST)
    ]
    require(
        fitting,
        f"{maps}: expected sens_maps to match kspace {shape}, with the coils first, second or last, "
        f"found shape {maps_shape}",
    )
    require(
        len(fitting) == 1 or _COILS_LAST not in fitting,
        f"{maps}: expected one clear coil axis, found shape {maps_shape}: "
        "set data.channels_last to true or false",
    )
    return stack_of(path, partial(_combined_slices, path, maps, fitting[0]), shape[0])


def _combined_slices(path: Path, maps: Path, order: tuple[int, ...], rows: slice) -> np.ndarray:
    images = []
    # One slice at a time, since all coils of a volume can take gigabytes.
    for row in range(rows.start, rows.stop):
        one = slice(row, row + 1)
        sensitivities = _values(maps, "sens_maps", (slice(None),) * order.index(0) + (one,))
        finite_float32(maps, f"slice {row} of sens_maps", as_channels(sensitivities))
        kspace = _values(path, "kspace", (one,))
        require(np.iscomplexobj(kspace), f"{path}: expected complex numbers in kspace, found {kspace.dtype}")
        images.append(combine_coils(kspace, sensitivities.transpose(np.argsort(order))))
    return as_channels(np.concatenate(images))
