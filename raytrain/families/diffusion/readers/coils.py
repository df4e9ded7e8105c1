"""Combining the coils of k-space with their sensitivity maps."""

import logging
from dataclasses import dataclass
from os.path import commonpath
from pathlib import Path

import numpy as np

from raytrain.toolkit import finite_float32, require

from ..settings import DiffusionDataConfig
from ..stacks import as_channels
from .hdf5 import shape_of, values_of

SENSITIVITY_SUFFIX = "_sensmap.h5"
# Sensitivity maps may hold the axes (slices, coils, H, W) in any of these orders.
_COILS_SECOND, _COILS_LAST, _COILS_FIRST = (0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 2, 3)
# Right maps explain nearly all of the coils' images, and unrelated ones one part in the number of coils.
_LEAST_EXPLAINED = 0.7


def coil_images(kspace: np.ndarray) -> np.ndarray:
    """Images from k-space, by the centred orthonormal inverse FFT."""
    axes = (-2, -1)
    return np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace, axes), norm="ortho"), axes)


def combine_coils(kspace: np.ndarray, sensitivities: np.ndarray) -> np.ndarray:
    """Two arrays (N, coils, H, W) to complex images (N, H, W)."""
    return (sensitivities.conj() * coil_images(kspace)).sum(axis=1)


def maps_for(volumes: list[Path], candidates: list[Path], has_views: bool) -> dict[Path, Path]:
    """Each volume's file of maps. Of several with its name, it takes the nearest in the tree of folders."""
    by_name: dict[str, list[Path]] = {}
    for file in dict.fromkeys(candidates):
        by_name.setdefault(file.name, []).append(file)
    found: dict[Path, Path] = {}
    for volume in volumes:
        name = volume.stem + SENSITIVITY_SUFFIX
        require(
            name in by_name,
            f"{volume}: expected its coil sensitivities in {name}, found no such file "
            "under data.sensitivity_path",
        )
        nearness = {file: len(commonpath([file, volume])) for file in by_name[name]}
        nearest = [file for file in nearness if nearness[file] == max(nearness.values())]
        require(len(nearest) == 1, f"{volume}: expected one {name}, found {' and '.join(map(str, nearest))}")
        found[volume] = nearest[0]
    owners: dict[Path, Path] = {}
    for volume, maps in found.items() if not has_views else ():
        require(
            owners.setdefault(maps, volume) == volume,
            f"{owners[maps]} and {volume} share {maps.name}. If they are views of one scan, set "
            "data.views to the map's three axes, as in [sag,cor,ax], and set data.transposed_views",
        )
    return found


@dataclass(frozen=True)
class Combination:
    path: Path
    maps: Path
    # The order says which of (slices, coils, H, W) each axis of the maps is.
    order: tuple[int, ...]
    is_transposed: bool

    def slices(self, rows: slice) -> np.ndarray:
        # Slices are read one at a time, since all coils of a volume can take gigabytes.
        return as_channels(
            np.concatenate([combine_coils(*self._at(n)) for n in range(rows.start, rows.stop)])
        )

    def _at(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        one = slice(row, row + 1)
        sensitivities = values_of(self.maps, "sens_maps", (slice(None),) * self.order.index(0) + (one,))
        finite_float32(self.maps, f"slice {row} of sens_maps", as_channels(sensitivities))
        kspace = values_of(self.path, "kspace", (one,))
        require(
            np.iscomplexobj(kspace), f"{self.path}: expected complex numbers in kspace, found {kspace.dtype}"
        )
        kspace = kspace.swapaxes(2, 3) if self.is_transposed else kspace
        return kspace, sensitivities.transpose(np.argsort(self.order))

    def warn_of_misfit(self, count: int) -> None:
        """A wrong axis of a cube fits in shape. By Cauchy and Schwarz, it shows in the combined energy."""
        found = most = 0.0
        for row in {count // 3, count // 2}:
            kspace, sensitivities = self._at(row)
            found += np.square(np.abs(combine_coils(kspace, sensitivities)), dtype=float).sum()
            norms = (
                np.square(np.abs(a), dtype=float).sum(axis=1) for a in (coil_images(kspace), sensitivities)
            )
            most += np.multiply(*norms).sum()
        if found < _LEAST_EXPLAINED * most:
            logging.getLogger("raytrain").warning(
                f"{self.maps.name} explains only {found / most:.0%} of the coil images of {self.path}, "
                "so its axes may be mixed up: check data.views, data.transposed_views and data.channels_last"
            )


def combination(path: Path, maps: Path, view: str | None, data: DiffusionDataConfig) -> Combination:
    shape, maps_shape = shape_of(path, "kspace"), shape_of(maps, "sens_maps")
    require(len(shape) == 4, f"{path}: expected kspace as (slices, coils, H, W), found shape {shape}")
    orders: list[tuple[int, ...]] = [_COILS_SECOND, _COILS_LAST, _COILS_FIRST]
    if is_transposed := view in (data.transposed_views or []):
        shape = (*shape[:2], shape[3], shape[2])
    if view and data.views:
        spatial = [2, 3]
        spatial.insert(data.views.index(view), 0)
        orders = [(1, *spatial), (*spatial, 1)]
    fitting = [
        order
        for order in orders
        if tuple(shape[axis] for axis in order) == maps_shape and data.channels_last in (None, order[-1] == 1)
    ]
    advice = (
        "check data.views and data.transposed_views" if view else "for a scan in three views, set data.views"
    )
    require(
        fitting,
        f"{maps}: expected sens_maps to match kspace {shape}, with the coils first, second or last, "
        f"found shape {maps_shape}: {advice}",
    )
    require(
        len({order[-1] == 1 for order in fitting}) == 1,
        f"{maps}: expected one clear coil axis, found shape {maps_shape}: "
        "set data.channels_last to true or false",
    )
    return Combination(path, maps, fitting[0], is_transposed)
