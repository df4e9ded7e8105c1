"""A reader for each kind of file."""

from collections.abc import Callable
from pathlib import Path

from ..settings import DiffusionDataConfig
from ..stacks import Stack
from . import arrays, fastmri, nifti, pictures

READERS: dict[tuple[str, ...], Callable[[Path, DiffusionDataConfig], Stack]] = {
    fastmri.SUFFIXES: fastmri.read,
    (".nii", ".nii.gz"): nifti.read,
    (".npy", ".npz"): arrays.read,
    (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm"): pictures.read,
}
EXPECTED = "HDF5 (.h5), NIfTI (.nii, .nii.gz), NumPy (.npy, .npz) or pictures (.png, .jpg, .tif, ...)"


def kind_of(file: Path) -> tuple[str, ...] | None:
    return next((suffixes for suffixes in READERS if file.name.lower().endswith(suffixes)), None)
