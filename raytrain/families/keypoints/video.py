"""Reading video and true positions from HDF5, npz, npy and video files."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raytrain.toolkit import (
    InputError,
    checked_suffix,
    finite_float32,
    open_hdf5,
    plain_arrays,
    read_arrays,
    require,
    require_keys,
)

from .settings import KeypointsDataConfig
from .video_files import SUFFIXES, decode, video_files

SNIPPET_FRAMES = 3

# The letters stand for Sequences, Frames, Channels, Height, Width.
_LAYOUTS = ("SFHWC", "SFCHW", "SFHW", "FHWC", "FCHW", "FHW")
_AXIS_NAMES = {"S": "sequences", "F": "frames", "C": "channels", "H": "height", "W": "width"}
_CHANNEL_COUNTS = (1, 3, 4)
_HDF5_SUFFIXES = (".hdf5", ".h5")


@dataclass
class Video:
    """Sequences of frames, kept in the file's own type and layout until frames are asked for."""

    path: Path
    pixels: np.ndarray | list[np.ndarray] | str
    """The array, one for each video file, or a name in an HDF5 file, which is opened for each read."""
    layout: str
    sizes: dict[str, int]
    white: float
    sites: Tensor | None
    """(sequences, frames, sites, 2) in (y, x) order, and NaN where hidden."""

    def frames(self) -> dict[int, range]:
        """The length of each sequence. Only video files differ in length."""
        lengths = (
            map(len, self.pixels) if isinstance(self.pixels, list) else [self.sizes["F"]] * self.sizes["S"]
        )
        return dict(enumerate(map(range, lengths)))

    def snippets(self, sequences: Sequence[int], starts: Sequence[int]) -> Tensor:
        """Consecutive frames from each start, (B, 3, C, H, W) from 0 to 1."""
        axes = self.layout.removeprefix("S")
        values = np.empty((len(starts), SNIPPET_FRAMES, *(self.sizes[axis] for axis in axes[1:])), np.float32)
        with ExitStack() as stack:
            pixels: Any = self.pixels
            if isinstance(pixels, str):
                pixels = stack.enter_context(open_hdf5(self.path))[pixels]
            for row, (sequence, start) in enumerate(zip(sequences, starts, strict=True)):
                span = slice(start, start + SNIPPET_FRAMES)
                if isinstance(pixels, list):
                    values[row] = pixels[sequence][span]
                    continue
                values[row] = pixels[sequence, span] if "S" in self.layout else pixels[span]
        frames = torch.from_numpy(values).div_(self.white)
        return frames.movedim(1 + axes.index("C"), 2) if "C" in axes else frames.unsqueeze(2)


def read_video(path: Path, data: KeypointsDataConfig) -> Video:
    """HDF5 frames that take more than `max_memory_gb` stay on disk."""
    if files := video_files(path):
        return _decoded(path, files, data)
    for key in ("max_side_pixels", "sites_path"):
        require(
            getattr(data, key) is None, f"data.{key} is for video files, such as .mp4, but {path} is none"
        )
    if checked_suffix(path, "video", (*_HDF5_SUFFIXES, ".npy", ".npz", *SUFFIXES)) not in _HDF5_SUFFIXES:
        return _video(path, read_arrays(path), {}, np.inf)
    with open_hdf5(path) as file:
        try:
            arrays = {name: entry for name, entry in file.items() if hasattr(entry, "dtype")}
            return _video(path, arrays, file.attrs, data.max_memory_gb)
        except OSError as error:
            raise InputError(f"{path}: expected readable arrays, but {error}") from error


def _decoded(path: Path, files: list[Path], data: KeypointsDataConfig) -> Video:
    clips: list[np.ndarray] = []
    for file in files:
        clips.append(
            decode(file, data.max_side_pixels, data.max_memory_gb * 1e9 - sum(c.nbytes for c in clips))
        )
        (count, *found, _), expected = clips[-1].shape, list(clips[0].shape[1:3])
        require(count >= SNIPPET_FRAMES, f"{file}: expected {SNIPPET_FRAMES} or more frames, found {count}")
        require(
            found == expected,
            f"{file}: expected frames of {expected} pixels as in {files[0].name}, found {found}",
        )
    sizes = dict(zip(_LAYOUTS[0], (len(clips), max(map(len, clips)), *clips[0].shape[1:]), strict=True))
    sites = _sites_beside(data.sites_path, [len(clip) for clip in clips]) if data.sites_path else None
    return Video(path.resolve(), clips, _LAYOUTS[0], sizes, 255, sites)


def _sites_beside(path: Path, lengths: list[int]) -> Tensor:
    """The file has a row for each frame, of all the videos end to end."""
    arrays = read_arrays(path)
    name = _one_of(path, arrays, "keypoints", "sites") or next(iter(plain_arrays(arrays)), "sites")
    require_keys(path, arrays, name if len(plain_arrays(arrays)) == 1 or name == "keypoints" else "sites")
    sites = _site_values(path, name, arrays[name])
    _check_sites(path, name, sites, (sum(lengths),))
    by_video = torch.tensor(sites).view(len(sites), -1, 2).flip(-1).split(lengths)
    return pad_sequence(list(by_video), batch_first=True, padding_value=torch.nan)


def _site_values(path: Path, name: str, array: np.ndarray) -> np.ndarray:
    """NaN marks a site that is hidden."""
    is_hidden = np.isnan(array) if array.dtype.kind == "f" else False
    values = finite_float32(path, name, np.where(is_hidden, np.zeros_like(array), array))
    return np.where(is_hidden, np.float32(np.nan), values)


def _video(
    path: Path, arrays: Mapping[str, Any], attributes: Mapping[str, Any], max_memory_gb: float
) -> Video:
    sites_name = _one_of(path, arrays, "keypoints", "sites")
    name = _one_of(path, arrays, "images", "frames")
    if name is None and len(plain_arrays(arrays)) == 1 and sites_name is None:
        [name] = plain_arrays(arrays)
    if name is None:
        raise InputError(f"{path}: expected an array images or frames, found {', '.join(arrays) or 'none'}")
    pixels = arrays[name]
    require(pixels.dtype.kind in "fiub", f"{path}: expected real numbers in {name}, found {pixels.dtype}")
    require(pixels.size, f"{path}: expected data in {name}, found an empty array of shape {pixels.shape}")

    sites = None if sites_name is None else _site_values(path, sites_name, np.asarray(arrays[sites_name]))
    layout = _find_layout(path, name, pixels.shape, sites, _flag(path, attributes, "channels_first"))
    sizes = {"S": 1, "C": 1} | dict(zip(layout, pixels.shape, strict=True))
    ordered_sites = None
    if sites is not None:
        _check_sites(path, str(sites_name), sites, _leading_sizes(layout, pixels.shape))
        ordered_sites = torch.tensor(sites).view(sizes["S"], sizes["F"], -1, 2)
        if not _flag(path, attributes, "y_first"):
            ordered_sites = ordered_sites.flip(-1)

    in_memory = pixels.nbytes <= max_memory_gb * 1e9
    if in_memory:
        pixels = pixels[()]
    white = _white_level(path, name, pixels)
    return Video(path.resolve(), pixels if in_memory else name, layout, sizes, white, ordered_sites)


def _one_of(path: Path, arrays: Mapping[str, Any], *names: str) -> str | None:
    found = [name for name in names if name in arrays]
    require(len(found) < 2, f"{path}: expected one of {' and '.join(names)}, found both")
    return found[0] if found else None


def _flag(path: Path, attributes: Mapping[str, Any], name: str) -> bool | None:
    """One of the published recorder's notes on how it saved the file."""
    key = f"save/format/{name}"
    if key not in attributes:
        return None
    value = attributes[key]
    # The text "False" would count as true.
    is_flag = np.ndim(value) == 0 and value in (0, 1)
    require(is_flag, f"{path}: expected a boolean in the attribute {key}, found {value!r}")
    return bool(value)


def _find_layout(
    path: Path, name: str, shape: tuple[int, ...], sites: np.ndarray | None, channels_first: bool | None
) -> str:
    """The one layout, such as "SFHWC", that fits the shape, the sites and the recorder's note."""
    layouts = [layout for layout in _LAYOUTS if _can_hold(layout, shape)]
    require(
        layouts,
        f"{path}: expected {name} as {_spelled(_LAYOUTS[0])} or with channels first, with at least "
        f"{SNIPPET_FRAMES} frames of 5x5 pixels and 1, 3 or 4 channels, found shape {shape}",
    )
    if channels_first is not None:
        layouts = [layout for layout in layouts if "C" not in layout or ("CH" in layout) == channels_first]
        require(
            layouts,
            f"{path}: expected channels {'first' if channels_first else 'last'} in {name}, "
            f"as the attribute save/format/channels_first says, found shape {shape}",
        )
    if sites is not None:
        layouts = [
            layout for layout in layouts if _sites_match(sites, _leading_sizes(layout, shape))
        ] or layouts
    require(
        len(layouts) == 1,
        f"{path}: found {name} of shape {shape}, which could be {' or '.join(map(_spelled, layouts))}; "
        f"expected all five axes, {_spelled(_LAYOUTS[0])}",
    )
    return layouts[0]


def _can_hold(layout: str, shape: tuple[int, ...]) -> bool:
    sizes = dict(zip(layout, shape, strict=False))
    return (
        len(layout) == len(shape)
        and sizes["F"] >= SNIPPET_FRAMES
        and sizes.get("C", 1) in _CHANNEL_COUNTS
        and min(sizes["H"], sizes["W"]) > max(_CHANNEL_COUNTS)
    )


def _spelled(layout: str) -> str:
    return f"({', '.join(_AXIS_NAMES[axis] for axis in layout)})"


def _leading_sizes(layout: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of the axes that pick one frame."""
    return shape[: layout.index("F") + 1]


def _sites_match(sites: np.ndarray, leading: tuple[int, ...]) -> bool:
    # A single site may come without an axis of its own.
    return sites.shape[-1] == 2 and leading in (sites.shape[:-2], sites.shape[:-1])


def _check_sites(path: Path, name: str, sites: np.ndarray, leading: tuple[int, ...]) -> None:
    require(
        _sites_match(sites, leading),
        f"{path}: expected {name} of shape ({', '.join(map(str, leading))}, sites, 2), found {sites.shape}",
    )
    # Objects may leave the picture, but where most lie outside it the unit is something else, such as pixels.
    seen = sites[np.isfinite(sites).all(-1)]
    require(seen.size, f"{path}: expected positions in {name}, found only NaN")
    require(
        (np.abs(seen) <= 1).all(-1).mean() >= 0.5,
        f"{path}: expected {name} on the image's scale of -1 to 1, found {seen.min():g} to {seen.max():g}",
    )


def _white_level(path: Path, name: str, pixels: Any) -> float:
    """The stored value of full brightness. This reads every pixel once, a piece at a time."""
    pieces = pixels.iter_chunks() if getattr(pixels, "chunks", None) else np.ndindex(pixels.shape[:-3])
    extremes = np.array([(piece.min(), piece.max()) for piece in map(pixels.__getitem__, pieces)], np.float64)
    require(np.isfinite(extremes).all(), f"{path}: expected finite numbers in {name}, found NaN or infinity")
    low, high = extremes.min(), extremes.max()
    require(low < high, f"{path}: expected pictures in {name}, found every value equal to {low:g}")
    is_float = pixels.dtype.kind == "f"
    white = 1 if high < 2 else 65535 if high > 255 and pixels.dtype.name == "uint16" else 255
    # Floats that peak at 3, say, are on neither scale. The margins allow for the overshoot of resampling.
    too_dark = is_float and white == 255 and high < 32
    require(
        low >= -0.1 * white and high <= (1.1 if is_float else 1) * white and not too_dark,
        f"{path}: expected {name} from 0 to 1, from 0 to 255, or as uint16, "
        f"found {pixels.dtype} from {low:g} to {high:g}",
    )
    return white
