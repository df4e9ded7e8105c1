"""Splitting points for training, validation and testing."""

from pathlib import Path

import numpy as np

from raytrain.toolkit import require

_MIN_POINTS = 20
_HELD_OUT_SHARE = 0.2
# The MMD's cost grows with the square of this.
_MAX_HELD_OUT = 10_000


def split_points(path: Path, points: np.ndarray) -> dict[str, np.ndarray]:
    """val and test have one size, because the MMD's floor depends on it."""
    count, dim = points.shape
    hint = " (transpose the data if each column is a point)" if dim > count else ""
    require(
        count >= max(_MIN_POINTS, dim),
        f"{path}: expected at least {max(_MIN_POINTS, dim)} points, one a row, "
        f"found {count} of {dim} coordinates{hint}",
    )
    size = min(round(count * _HELD_OUT_SHARE), _MAX_HELD_OUT)
    # Unlike default_rng, RandomState promises the same stream in every NumPy release.
    shuffled = points[np.random.RandomState(0).permutation(count)]
    splits = {"train": shuffled[2 * size :], "val": shuffled[:size], "test": shuffled[size : 2 * size]}
    for name, part in splits.items():
        require(np.ptp(part, axis=0).any(), f"{path}: expected points that differ, found all of {name} equal")
    return splits
