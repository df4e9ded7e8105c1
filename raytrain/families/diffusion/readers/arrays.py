"""Images in npy and npz files. Their values are taken as they are."""

from functools import partial
from pathlib import Path

import numpy as np

from raytrain.toolkit import plain_arrays, read_arrays, require, require_keys

from ..settings import DiffusionDataConfig
from ..splits import split_named
from ..stacks import Stack, as_channels, stack_of

_MAX_CHANNELS = 4


def read(path: Path, data: DiffusionDataConfig) -> Stack:
    if path.suffix.lower() == ".npy":
        count = len(_channels_first(path, _mapped(path), data.channels_last))
        return stack_of(path, partial(_read_mapped, path, data.channels_last), count)
    arrays = read_arrays(path)
    if data.key:
        require_keys(path, arrays, data.key)
    keys = [data.key] if data.key else _image_keys(arrays)
    found = ", ".join(f"{key} {array.shape}" for key, array in arrays.items()) or "nothing"
    require(len(keys) == 1, f"{path}: expected one array of images, or data.key to name it, found {found}")
    return _in_memory(path, arrays[keys[0]], data.channels_last)


def named_splits(path: Path, data: DiffusionDataConfig) -> dict[str, list[Stack]]:
    """The splits of an npz file whose image arrays are named like `x_train` and `x_test`, if it is one."""
    if data.key or path.suffix.lower() != ".npz" or not path.is_file():
        return {}
    arrays = read_arrays(path)
    keys = _image_keys(arrays)
    splits = {name: key for key in keys if (name := split_named(key))}
    if "train" not in splits or len(splits) < len(keys):
        return {}
    return {name: [_in_memory(path, arrays[key], data.channels_last)] for name, key in splits.items()}


def _image_keys(arrays: dict[str, np.ndarray]) -> list[str]:
    """Labels and the like, which have fewer axes, are passed over."""
    arrays = plain_arrays(arrays)
    return [key for key, array in arrays.items() if array.ndim >= 3 or len(arrays) == 1]


def _in_memory(path: Path, array: np.ndarray, channels_last: bool | None) -> Stack:
    images = _channels_first(path, array, channels_last)
    return stack_of(path, partial(_read_rows, images), len(images))


def _mapped(path: Path) -> np.ndarray:
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError):
        # A file that cannot be mapped is left to `read_arrays`, which explains the fault.
        return read_arrays(path)[path.stem]
    require(isinstance(loaded, np.ndarray), f"{path}: expected one array, found an npz archive: rename it")
    return loaded


def _read_mapped(path: Path, channels_last: bool | None, rows: slice) -> np.ndarray:
    return _read_rows(_channels_first(path, _mapped(path), channels_last), rows)


def _read_rows(images: np.ndarray, rows: slice) -> np.ndarray:
    return as_channels(images[rows, 0]) if np.iscomplexobj(images) else images[rows]


def _channels_first(path: Path, array: np.ndarray, channels_last: bool | None) -> np.ndarray:
    """A view (N, C, H, W) of one image or of several."""
    shape = array.shape
    require(
        2 <= array.ndim <= 4 and array.size,
        f"{path}: expected images as (H, W), (N, H, W), (N, C, H, W) or (N, H, W, C), found shape {shape}",
    )
    if array.ndim == 2:
        require(
            max(shape) <= 8 * min(shape),
            f"{path}: expected an image, found shape {shape}: if its rows are images, save them as (N, H, W)",
        )
        return array[None, None]
    first, last = shape[-3] <= _MAX_CHANNELS, shape[-1] <= _MAX_CHANNELS
    if array.ndim == 3 and not first and not last:
        return array[:, None]
    if channels_last is None:
        # Three axes that start with a short one could also be a few grey images.
        few_images = array.ndim == 3 and first and shape[0] > 1
        require(
            first != last and not few_images,
            f"{path}: expected one clear channel axis, found shape {shape}: set data.channels_last to true "
            "or false, or save the images as (N, C, H, W)",
        )
        channels_last = last
    images = array if array.ndim == 4 else array[None]
    images = np.moveaxis(images, 3, 1) if channels_last else images
    require(
        images.shape[1] == 1 or not np.iscomplexobj(images),
        f"{path}: expected complex images to have one channel, found shape {shape}",
    )
    return images
