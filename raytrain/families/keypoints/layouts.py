"""Telling from an array's shape which axis of a video is which."""

from pathlib import Path

import numpy as np

from raytrain.toolkit import require

SNIPPET_FRAMES = 3

# Axes: Sequences, Frames, Channels, Height, Width.
_LAYOUTS = ("SFHWC", "SFCHW", "SFHW", "FHWC", "FCHW", "FHW")
_AXIS_NAMES = {"S": "sequences", "F": "frames", "C": "channels", "H": "height", "W": "width"}
_CHANNEL_COUNTS = (1, 3, 4)


def find_layout(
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
            layout for layout in layouts if sites_match(sites, leading_sizes(layout, shape))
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


def leading_sizes(layout: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of the axes that pick one frame."""
    return shape[: layout.index("F") + 1]


def sites_match(sites: np.ndarray, leading: tuple[int, ...]) -> bool:
    # A single site may come without an axis of its own.
    return sites.shape[-1] == 2 and leading in (sites.shape[:-2], sites.shape[:-1])
