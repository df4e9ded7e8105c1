"""Picture files, one image each. Values of 8 and 16 bits are scaled to [0, 1]."""

from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from raytrain.toolkit import InputError, require

from ..settings import DiffusionDataConfig
from ..stacks import Stack, stack_of


def read(path: Path, data: DiffusionDataConfig) -> Stack:
    return stack_of(path, partial(_pixels, path), 1)


def _pixels(path: Path, rows: slice) -> np.ndarray:
    try:
        with Image.open(path) as stored:
            # A camera's MPO file is a JPEG followed by its previews.
            frames = 1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)
            require(frames == 1, f"{path}: expected one picture, found {frames} frames")
            picture = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: expected a picture, but {error}") from error
    if picture.mode.startswith("I;16") or (picture.mode, stored.format) == ("I", "PPM"):
        return np.asarray(picture)[None, None] / 65535
    if picture.mode in ("I", "F"):
        return np.asarray(picture)[None, None]
    mode = "L" if picture.mode in ("1", "L", "LA") else "RGB"
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "black"), picture.convert("RGBA"))
    return np.atleast_3d(np.asarray(picture.convert(mode))).transpose(2, 0, 1)[None] / np.float32(255)
