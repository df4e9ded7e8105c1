"""Pictures of images with 1 (grey), 2 (complex), 3 (colour) or more channels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHEET_IMAGES = 256


def _pictures(images: Sequence[Tensor], reference: Sequence[Tensor]) -> list[np.ndarray]:
    """Each image as RGB (H, W, 3) in [0, 1], on one scale that suits the reference images."""
    low, high = np.percentile(np.concatenate([_visible(image).ravel() for image in reference]), [1, 99.9])
    return [((_visible(image) - low) / ((high - low) or 1)).clip(0, 1) for image in images]


def _visible(image: Tensor) -> np.ndarray:
    image = image.nan_to_num(0, 0, 0).double()
    if len(image) == 2:
        image = image.norm(dim=0, keepdim=True)
    return (image if len(image) == 3 else image[:1]).expand(3, -1, -1).permute(1, 2, 0).numpy()


def samples_figure(real: list[Tensor], samples: Tensor, columns: int) -> Figure:
    """A row of real images above rows of samples, on the same scale."""
    from matplotlib.figure import Figure

    rows = 1 + math.ceil(len(samples) / columns)
    aspect = min(max(samples.shape[2] / samples.shape[3], 0.5), 2)
    figure = Figure(figsize=(1.25 * columns, 1.25 * aspect * rows + 0.7), layout="constrained")
    panels = figure.subfigures(2, 1, squeeze=False, height_ratios=[1.15, rows - 1]).ravel()
    for panel, title, images in zip(panels, ("Data", "Samples"), (real, list(samples)), strict=True):
        values = np.concatenate([image.double().numpy().ravel() for image in images])
        panel.suptitle(f"{title}: mean {values.mean():.3g}, standard deviation {values.std():.3g}")
        grid = panel.subplots(math.ceil(len(images) / columns), columns).ravel()
        for axes in grid:
            axes.set_axis_off()
        for axes, picture in zip(grid, _pictures(images, real), strict=False):
            axes.imshow(picture)
    return figure


def contact_sheet(samples: Tensor) -> Image.Image:
    """The first samples side by side, pixel for pixel."""
    shown = list(samples[:_SHEET_IMAGES])
    columns = math.ceil(math.sqrt(len(shown)))
    height, width = samples.shape[2:]
    sheet = Image.new("RGB", (columns * width, math.ceil(len(shown) / columns) * height))
    for index, picture in enumerate(_pictures(shown, shown)):
        row, column = divmod(index, columns)
        sheet.paste(Image.fromarray((255 * picture).round().astype(np.uint8)), (column * width, row * height))
    return sheet
