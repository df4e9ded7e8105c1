"""What every reader returns: images of one shape that are read on demand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from raytrain.toolkit import finite_float32, require

_VALUES_PER_READ = 2**24


@dataclass(frozen=True)
class Stack:
    """Images from one file. `source` gives those of a slice as (N, C, H, W), and keeps no file open."""

    path: Path
    source: Callable[[slice], np.ndarray]
    rows: range
    shape: tuple[int, int, int]
    gain: float = 1.0
    # This many images in a row show the same place, as the volumes of a series do.
    repeats: int = 1

    def __post_init__(self) -> None:
        found = (len(self.rows), *self.shape)
        require(all(found), f"{self.path}: expected images, found an empty array of shape {found}")

    def __len__(self) -> int:
        return len(self.rows)

    def part(self, start: int, stop: int) -> "Stack":
        return replace(self, rows=self.rows[start:stop])

    def read(self) -> np.ndarray:
        """(N, C, H, W) in float32."""
        name = f"the images from number {self.rows.start} on" if self.rows.start else "the images"
        images = finite_float32(self.path, name, self.source(slice(self.rows.start, self.rows.stop)))
        return images * np.float32(self.gain)

    def read_in_parts(self) -> Iterator[np.ndarray]:
        count = max(1, _VALUES_PER_READ // int(np.prod(self.shape)))
        return (self.part(start, start + count).read() for start in range(0, len(self), count))


def stack_of(path: Path, source: Callable[[slice], np.ndarray], count: int) -> Stack:
    """A stack that takes its shape from its first image."""
    require(count, f"{path}: expected images, found none")
    channels, height, width = source(slice(0, 1)).shape[1:]
    return Stack(path, source, range(count), (channels, height, width))


def as_channels(images: np.ndarray) -> np.ndarray:
    """(N, H, W) to (N, 1, H, W), or to (N, 2, H, W) with the real part first where they are complex."""
    return np.stack([images.real, images.imag], axis=1) if np.iscomplexobj(images) else images[:, None]


def energy(stack: Stack) -> float:
    return sum(float(np.square(images, dtype=np.float64).sum()) for images in stack.read_in_parts())


def scaled_volume(stack: Stack, total_energy: float, voxels: int | None = None) -> Stack:
    """The published scaling, 2 sqrt(voxels) / norm. It removes the arbitrary gain of each scan."""
    require(total_energy, f"{stack.path}: expected a scan, found only zeros")
    voxels = voxels or len(stack) * stack.shape[1] * stack.shape[2]
    return replace(stack, gain=2 * (voxels / total_energy) ** 0.5)
