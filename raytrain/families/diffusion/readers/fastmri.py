"""fastMRI-style HDF5 volumes: a stored reconstruction, or k-space combined with coil sensitivities."""

from functools import partial
from pathlib import Path

import numpy as np

from raytrain.toolkit import InputError, cached_per_file, finite_float32, open_hdf5, require

from ..settings import DiffusionDataConfig
from ..stacks import Stack, as_channels, energy, scaled_volume, stack_of
from .coils import combination
from .hdf5 import shape_of, values_of

SUFFIXES = (".h5", ".hdf5")
# The first key is preferred, since only it keeps the phase.
_RECONSTRUCTIONS = ("reconstruction_mvue", "reconstruction_rss", "reconstruction_esc")


def lacks_image(path: Path, data: DiffusionDataConfig) -> bool:
    """fastMRI's masked test scans have no image. With views, the published program skips all such files."""
    with open_hdf5(path) as file:
        return bool("mask" in file or data.views) and not any(key in file for key in _RECONSTRUCTIONS)


def read(path: Path, data: DiffusionDataConfig, maps: Path | None = None) -> Stack:
    with open_hdf5(path) as file:
        keys = list(file)
    key, view = data.key or next((key for key in _RECONSTRUCTIONS if key in keys), None), _view_of(path, data)
    require(
        key or maps,
        f"{path}: expected one of {', '.join(_RECONSTRUCTIONS)}, or data.key to name the images, or "
        f"data.sensitivity_path to combine kspace, found {', '.join(keys) or 'nothing'}",
    )
    stored_shape = shape_of(path, key) if key else None
    if maps:
        coils = combination(path, maps, view, data)
        stack = stack_of(path, coils.slices, shape_of(path, "kspace")[0])
        coils.warn_of_misfit(len(stack))
    else:
        assert key and stored_shape
        require(
            len(stored_shape) == 3,
            f"{path}: expected {key} as (slices, H, W) or (slices, H, W, 2), found shape {stored_shape}",
        )
        source = partial(_stored_slices, path, key, view in (data.transposed_views or []))
        stack = stack_of(path, source, stored_shape[0])
    total = cached_per_file(_kspace_energy, path) if "kspace" in keys else energy(stack)
    return scaled_volume(stack, total, int(np.prod(stored_shape)) if stored_shape else None)


def _view_of(path: Path, data: DiffusionDataConfig) -> str | None:
    """The nearest folder decides, since one further up may hold a view's letters by chance."""
    for folder in path.parents if data.views else ():
        if found := [view for view in data.views or [] if view.lower() in folder.name.lower()]:
            return found[0]
    if data.views:
        raise InputError(f"{path}: expected it in a folder named after one of data.views, {data.views}")
    return None


def _stored_slices(path: Path, key: str, is_transposed: bool, rows: slice) -> np.ndarray:
    images = values_of(path, key, (rows,))
    return as_channels(images.swapaxes(1, 2) if is_transposed else images)


def _kspace_energy(path: Path) -> float:
    total = 0.0
    for row in range(shape_of(path, "kspace")[0]):
        parts = as_channels(values_of(path, "kspace", (slice(row, row + 1),)))
        total += np.square(finite_float32(path, f"slice {row} of kspace", parts), dtype=np.float64).sum()
    return float(total)
