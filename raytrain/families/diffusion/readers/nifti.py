"""NIfTI volumes as axial slices, from the bottom up, with the front at the top and the left on the left."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from raytrain.toolkit import InputError, import_extra, require

from ..settings import DiffusionDataConfig
from ..stacks import Stack, as_channels, scaled_volume, stack_of


def read(path: Path, data: DiffusionDataConfig) -> Stack:
    with _opened(path) as (voxels, orientation):
        count = voxels.shape[orientation[:, 0].argmax()]
    stack = stack_of(path, partial(_slices, path), count)
    energies = np.concatenate(
        [np.square(part, dtype=np.float64).sum(axis=(1, 2, 3)) for part in stack.read_in_parts()]
    )
    # Templates and masked scans are padded with empty slices, which must not become the validation set.
    filled = np.flatnonzero(energies)
    if len(filled):
        stack = stack.part(filled[0], filled[-1] + 1)
    return scaled_volume(stack, float(energies.sum()))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, np.ndarray]]:
    """The unread voxels on three axes, and for each axis its world axis and its direction."""
    nibabel = import_extra("nibabel", "nifti")
    unreadable = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError)
    try:
        image = nibabel.load(path, mmap=False)
        shape = (*image.shape, 1, 1)[:3]
        require(
            np.prod(shape) == np.prod(image.shape),
            f"{path}: expected one 3-D volume, found shape {image.shape}",
        )
        orientation = nibabel.io_orientation(image.affine)
        require(
            np.isfinite(orientation).all(), f"{path}: expected an affine with three directions, found fewer"
        )
        yield image.dataobj.reshape(shape), orientation
    except InputError:
        raise
    except (*unreadable, OSError, EOFError, ValueError, zlib.error) as error:
        raise InputError(f"{path}: expected a NIfTI file, but {' '.join(str(error).split())}") from error


def _slices(path: Path, rows: slice) -> np.ndarray:
    with _opened(path) as (voxels, orientation):
        axis = int(orientation[:, 0].argmax())
        if orientation[axis, 1] < 0:
            rows = slice(voxels.shape[axis] - rows.stop, voxels.shape[axis] - rows.start)
        block = voxels[(slice(None),) * axis + (rows,)]
    upright = import_extra("nibabel", "nifti").apply_orientation(block, orientation)
    return as_channels(upright.transpose(2, 1, 0)[:, ::-1])
