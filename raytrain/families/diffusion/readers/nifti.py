"""NIfTI volumes as axial slices, from the bottom up, with the front at the top and the left on the left."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import interpolate

from raytrain.toolkit import InputError, finite_float32, import_extra, require

from ..settings import DiffusionDataConfig
from ..stacks import Stack, as_channels, scaled_volume, stack_of

_SQUARE_ENOUGH = 1.01


def read(path: Path, data: DiffusionDataConfig) -> Stack:
    with _opened(path) as (voxels, orientation, _):
        count, volumes = voxels.shape[orientation[:, 0].argmax()], voxels.shape[3]
    stack = replace(stack_of(path, partial(_slices, path), count * volumes), repeats=volumes)
    energies = np.concatenate(
        [np.square(part, dtype=np.float64).sum(axis=(1, 2, 3)) for part in stack.read_in_parts()]
    )
    # Templates and masked scans are padded with empty slices, which must not become the validation set.
    filled = np.flatnonzero(energies) // volumes
    if len(filled):
        stack = stack.part(filled[0] * volumes, (filled[-1] + 1) * volumes)
    return scaled_volume(stack, float(energies.sum()))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, np.ndarray, np.ndarray]]:
    """The unread voxels (X, Y, Z, volumes); each axis's world axis and direction; a voxel's world sizes."""
    nibabel = import_extra("nibabel", "nifti")
    unreadable = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError)
    try:
        image = nibabel.load(path, mmap=False)
        shape = (*image.shape, 1, 1, 1)[:4]
        require(
            np.prod(shape) == np.prod(image.shape),
            f"{path}: expected a 3-D volume or a series of them, found shape {image.shape}",
        )
        orientation = nibabel.io_orientation(image.affine)
        require(
            np.isfinite(orientation).all(), f"{path}: expected an affine with three directions, found fewer"
        )
        sizes = nibabel.affines.voxel_sizes(image.affine)
        yield image.dataobj.reshape(shape), orientation, sizes[orientation[:, 0].argsort()]
    except InputError:
        raise
    except (*unreadable, OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path}: expected a NIfTI file, but {' '.join(str(error).split())}") from error


def _slices(path: Path, rows: slice) -> np.ndarray:
    """In a series, a slice of every volume comes before the next slice, so blocks hold out anatomy."""
    with _opened(path) as (voxels, orientation, sizes):
        axis, volumes = int(orientation[:, 0].argmax()), voxels.shape[3]
        first, end = rows.start // volumes, -(-rows.stop // volumes)
        span = slice(first, end)
        if orientation[axis, 1] < 0:
            span = slice(voxels.shape[axis] - end, voxels.shape[axis] - first)
        block = voxels[(slice(None),) * axis + (span,)]
    upright = import_extra("nibabel", "nifti").apply_orientation(block, orientation).transpose(2, 3, 1, 0)
    images = upright.reshape(-1, *upright.shape[2:])[
        rows.start - first * volumes : rows.stop - first * volumes
    ]
    return _with_square_pixels(path, as_channels(images[:, ::-1]), sizes[[1, 0]])


def _with_square_pixels(path: Path, images: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The coarser axis is stretched."""
    if sizes.max() < _SQUARE_ENOUGH * sizes.min():
        return images
    shape = np.round(images.shape[2:] * sizes / sizes.min()).astype(int).tolist()
    return interpolate(
        torch.from_numpy(finite_float32(path, "the images", images)), shape, mode="bilinear"
    ).numpy()
