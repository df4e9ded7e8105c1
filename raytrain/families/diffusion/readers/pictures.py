"""Picture files, one image each. Values of 8 and 16 bits are scaled to [0, 1]."""

import re
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from raytrain.toolkit import InputError, import_extra, require

from ..settings import DiffusionDataConfig
from ..stacks import Stack, stack_of


def read(path: Path, data: DiffusionDataConfig) -> Stack:
    return stack_of(path, partial(_pixels, path), 1)


def _is_deep_colour(stored: ImageFile.ImageFile) -> bool:
    """Pillow would cut such a picture's colour channels to 8 bits."""
    how = stored.tile[0].args if stored.tile else None
    is_deep_ppm = stored.format == "PPM" and isinstance(how, tuple) and how[-1] > 255
    return stored.mode in ("RGB", "RGBA") and (is_deep_ppm or bool(re.search(r"[AB];16", str(how))))


def _deep_colour(path: Path, exif: Image.Exif) -> np.ndarray:
    av, channels = import_extra("av", "video"), []
    try:
        with path.open("rb") as file, av.open(file) as container:
            pixels = next(container.decode(video=0)).to_ndarray(format="rgba64le") / np.float32(65535)
    except av.FFmpegError as error:
        raise InputError(f"{path}: expected a picture, but {error.strerror}") from error
    for values in (pixels[..., :3] * pixels[..., 3:]).transpose(2, 0, 1):
        channel = Image.fromarray(np.ascontiguousarray(values))
        channel.getexif()[ExifTags.Base.Orientation] = exif.get(ExifTags.Base.Orientation, 1)
        channels.append(np.asarray(ImageOps.exif_transpose(channel)))
    return np.stack(channels)[None]


def _pixels(path: Path, rows: slice) -> np.ndarray:
    try:
        with Image.open(path) as stored:
            # A camera's MPO file is a JPEG followed by its previews.
            frames = 1 if stored.format == "MPO" else getattr(stored, "n_frames", 1)
            require(frames == 1, f"{path}: expected one picture, found {frames} frames")
            if _is_deep_colour(stored):
                return _deep_colour(path, stored.getexif())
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
