"""Decoding video files, through PyAV."""

from pathlib import Path

import numpy as np

from raytrain.toolkit import InputError, import_extra, require

SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")


def video_files(path: Path) -> list[Path]:
    """The file, or those of a folder in the order of their names."""
    found = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    return [file for file in found if file.suffix.lower() in SUFFIXES and file.is_file()]


def decode(path: Path, max_side_pixels: int | None, room_bytes: float) -> np.ndarray:
    """(frames, height, width, 3) in uint8, upright as a player shows them."""
    av, frames = import_extra("av", "video"), list[np.ndarray]()
    try:
        # Given a name, FFmpeg would follow a playlist to other files and addresses.
        with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "none"}) as container:
            require(container.streams.video, f"{path}: expected a video, found no such stream in it")
            stream = container.streams.video[0]
            width, height = stream.width * float(stream.sample_aspect_ratio or 1), stream.height
            ratio = min(1.0, (max_side_pixels or np.inf) / max(width, height, 1))
            size = {"width": max(round(width * ratio), 1), "height": max(round(height * ratio), 1)}
            for frame in container.decode(stream):
                pixels = frame.to_ndarray(format="rgb24", interpolation="AREA", **size)
                require(
                    max(len(frames) + 1, stream.frames) * pixels.nbytes <= room_bytes,
                    f"{path}: its frames do not fit into data.max_memory_gb: raise that, "
                    "or shrink them with data.max_side_pixels",
                )
                frames.append(np.rot90(pixels, frame.rotation // 90))
    except av.FFmpegError as error:
        raise InputError(f"{path}: expected a video, but {error.strerror}") from error
    require(frames, f"{path}: expected a video, found no frames")
    return np.stack(frames)
