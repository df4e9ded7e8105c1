"""Datasets of resized images. An item is {"image": float32 (C, H, W)}."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Dataset

from raytrain.toolkit import Arrays, Data

from .stacks import Stack

MAX_BYTES_IN_MEMORY = 2**30


@dataclass(frozen=True)
class Preprocessing:
    """Each image is shrunk to fit `max_side_pixels`, and then gives one item per factor."""

    channels: int
    max_side_pixels: int | None
    factors: tuple[float, ...]

    def fitted_size(self, height: int, width: int) -> tuple[int, int]:
        ratio = min(1.0, (self.max_side_pixels or np.inf) / max(height, width))
        return max(1, round(height * ratio)), max(1, round(width * ratio))

    def sizes(self, height: int, width: int) -> list[tuple[int, int]]:
        height, width = self.fitted_size(height, width)
        # The small term keeps 0.7 x 90 from rounding down to 62.
        return [(int(height * factor + 1e-6), int(width * factor + 1e-6)) for factor in self.factors]

    def apply(self, array: np.ndarray, which: slice = slice(None)) -> list[Tensor]:
        """(N, C, H, W) to one such tensor for each of the chosen factors."""
        images = torch.from_numpy(array)
        count, channels, height, width = images.shape
        if channels == 1 and self.channels == 2:
            images = torch.cat([images, torch.zeros_like(images)], dim=1)
        fitted = _resized(images, self.fitted_size(height, width), antialias=True)
        return [
            _resized(fitted, size, antialias=False).expand(count, self.channels, *size)
            for size in self.sizes(height, width)[which]
        ]


def _resized(images: Tensor, size: tuple[int, int], antialias: bool) -> Tensor:
    if images.shape[2:] == size:
        return images
    return F.interpolate(images, size, mode="bilinear", antialias=antialias)


class Slices(Dataset):
    """Every image at every factor. Shapes are known before any read, so batches can be grouped by them."""

    def __init__(self, stacks: list[Stack], preprocessing: Preprocessing) -> None:
        self.stacks = stacks
        self.preprocessing = preprocessing
        self.starts = [0, *accumulate(len(stack) for stack in stacks)]
        # Each image has a tensor for each factor. While the list is empty, items are read from their files.
        self.kept: list[tuple[Tensor, ...]] = []

    def __len__(self) -> int:
        return self.starts[-1] * len(self.preprocessing.factors)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        factor, image = divmod(range(len(self))[index], self.starts[-1])
        if self.kept:
            return {"image": self.kept[image][factor]}
        file = bisect_right(self.starts, image) - 1
        row = image - self.starts[file]
        stored = self.stacks[file].part(row, row + 1).read()
        (images,) = self.preprocessing.apply(stored, slice(factor, factor + 1))
        return {"image": images[0]}

    def item_shapes(self) -> list[tuple[int, int]]:
        sizes = [self.preprocessing.sizes(*stack.shape[1:]) for stack in self.stacks]
        return [
            stack_sizes[factor]
            for factor in range(len(self.preprocessing.factors))
            for stack, stack_sizes in zip(self.stacks, sizes, strict=True)
            for _ in stack.rows
        ]


class RandomlyRescaled(Dataset):
    """Each image at a factor of its own, drawn once from an interval, as in the published runs."""

    def __init__(self, images: Data, sizes: list[tuple[int, int]], interval: tuple[float, float]) -> None:
        self.images, self.sizes = images, sizes
        self.factors = np.random.RandomState(0).uniform(*interval, len(sizes)).tolist()
        # Samples take the size of the first image.
        self.factors[0] = interval[1]

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        image = self.images[index]["image"][None]
        return {"image": F.interpolate(image, scale_factor=self.factors[index], mode="bilinear")[0]}

    def item_shapes(self) -> list[tuple[int, int]]:
        return [
            (int(h * factor), int(w * factor))
            for (h, w), factor in zip(self.sizes, self.factors, strict=True)
        ]


def checked_dataset(
    stacks: list[Stack], preprocessing: Preprocessing, interval: tuple[float, float] | None = None
) -> Data:
    """Read every image once, which checks it, and keep them all if they fit in memory."""
    if interval:
        whole = replace(preprocessing, factors=(1.0,))
        return RandomlyRescaled(checked_dataset(stacks, whole), Slices(stacks, whole).item_shapes(), interval)
    slices = Slices(stacks, preprocessing)
    shapes = slices.item_shapes()
    parts = (part for stack in stacks for part in stack.read_in_parts())
    if 4 * preprocessing.channels * sum(height * width for height, width in shapes) > MAX_BYTES_IN_MEMORY:
        for _ in parts:
            pass
        return slices
    prepared = [preprocessing.apply(part) for part in parts]
    if len(preprocessing.factors) == 1 and len(set(shapes)) == 1:
        return Arrays(image=torch.cat([images for (images,) in prepared]))
    slices.kept = [versions for part in prepared for versions in zip(*part, strict=True)]
    return slices


def spread_images(data: Data, count: int) -> list[Tensor]:
    """At most `count` images, evenly spaced through a dataset."""
    indices = np.linspace(0, len(data) - 1, min(count, len(data))).round().astype(int)
    return [data[index]["image"] for index in indices.tolist()]
