"""The map between an environment's units and the [-1, 1] of the demonstration files."""

from collections.abc import Mapping
from dataclasses import asdict, astuple, dataclass, fields
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raytrain.toolkit import finite_float32, read_arrays, require, require_keys

NORMALIZATION_FILE = "normalization.npz"
_EPSILON = 1e-6


@dataclass
class Normalization:
    """The least and greatest value of each observation and action, in the environment's units."""

    obs_min: np.ndarray
    obs_max: np.ndarray
    action_min: np.ndarray
    action_max: np.ndarray

    @classmethod
    def read(cls, path: Path, observation_size: int, action_size: int | None) -> "Normalization":
        arrays = read_arrays(path)
        require_keys(path, arrays, *(field.name for field in fields(cls)))
        limits = []
        for kind, size in (("obs", observation_size), ("action", action_size)):
            low, high = (
                finite_float32(path, key, arrays[key]).ravel() for key in (f"{kind}_min", f"{kind}_max")
            )
            size = size or len(low)
            require(
                len(low) == len(high) == size,
                f"{path}: expected {size} values in {kind}_min and {kind}_max, as in the demonstrations, "
                f"found {len(low)} and {len(high)}",
            )
            require((low <= high).all(), f"{path}: expected {kind}_min <= {kind}_max, found {low} and {high}")
            limits += [low, high]
        return cls(*limits)

    @classmethod
    def zeros(cls, observation_size: int, action_size: int) -> "Normalization":
        """Unknown limits, for a place that must hold tensors."""
        sizes = (observation_size, observation_size, action_size, action_size)
        return cls(*(np.zeros(size, np.float32) for size in sizes))

    @classmethod
    def among(cls, tensors: Mapping[str, Tensor]) -> "Normalization | None":
        """The limits among an item's or a model's tensors. None if they are absent or unknown."""
        limits = [tensors[field.name].cpu().numpy() for field in fields(cls) if field.name in tensors]
        return cls(*limits) if any(limit.any() for limit in limits) else None

    def tensors(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(limit) for name, limit in asdict(self).items()}

    def agrees_with(self, other: "Normalization") -> bool:
        # Loose enough for a copy in float16.
        return all(
            own.shape == given.shape and np.allclose(own, given, rtol=1e-3)
            for own, given in zip(astuple(self), astuple(other), strict=True)
        )

    def write(self, path: Path) -> None:
        np.savez(path, **asdict(self))

    def unscale_actions(self, actions: np.ndarray) -> np.ndarray:
        return (actions + 1) / 2 * (self.action_max - self.action_min) + self.action_min


def scale(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return 2 * (values - low) / (high - low + _EPSILON) - 1
