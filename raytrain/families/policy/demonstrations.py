"""Reading demonstration files."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from raytrain.toolkit import finite_float32, read_arrays, require, require_keys

from .normalization import Normalization, scale

# The limit leaves room for the rounding of float16 files.
_MAX_ACTION = 1.002


@dataclass
class Demonstrations:
    """Trajectories laid end to end."""

    path: Path
    states: Tensor  # (steps, observation)
    actions: Tensor  # (steps, action)
    lengths: Tensor  # (trajectories,)

    @property
    def sizes(self) -> tuple[int, int]:
        return self.states.shape[1], self.actions.shape[1]

    def limits(self) -> Normalization:
        return Normalization(
            *(end.numpy() for rows in (self.states, self.actions) for end in rows.aminmax(dim=0))
        )

    def scaled_by(self, limits: Normalization) -> "Demonstrations":
        """Actions beyond the limits of training, as a validation file may have, stay out of reach."""
        states = scale(self.states.numpy(), limits.obs_min, limits.obs_max)
        actions = self.actions.numpy()
        actions = scale(actions, limits.action_min, limits.action_max) if actions.size else actions
        return replace(self, states=torch.from_numpy(states), actions=torch.from_numpy(actions))

    def require_scaled(self) -> None:
        require(
            self.actions.abs().max() <= _MAX_ACTION,
            f"{self.path}: expected actions in [-1, 1], which is all that the sampler can reach, found "
            f"{self.actions.min():.4g} to {self.actions.max():.4g}: set data.normalize=true, "
            "or scale each column by 2 (x - min) / (max - min) - 1",
        )


def read_demonstrations(path: Path, max_trajectories: int | None = None) -> Demonstrations:
    arrays = read_arrays(path)
    require_keys(path, arrays, "states", "actions", "traj_lengths")
    states, actions = (_rows(path, name, arrays[name]) for name in ("states", "actions"))
    lengths = _lengths(path, arrays["traj_lengths"])
    require(
        len(states) == len(actions) == lengths.sum(),
        f"{path}: expected {lengths.sum()} rows in states and actions, the sum of traj_lengths, "
        f"found {len(states)} and {len(actions)}",
    )
    lengths = lengths[:max_trajectories]
    return Demonstrations(path, states[: lengths.sum()], actions[: lengths.sum()], lengths)


def read_states(path: Path) -> Demonstrations:
    """Trajectories without actions. States with nothing else are one trajectory."""
    arrays = read_arrays(path)
    if path.suffix.lower() == ".npy":
        arrays = {"states": arrays[path.stem]}
    require_keys(path, arrays, "states")
    states = _rows(path, "states", arrays["states"])
    if arrays.keys() <= {"states", "actions"}:
        arrays["traj_lengths"] = np.array([len(states)])
    require_keys(path, arrays, "traj_lengths")
    lengths = _lengths(path, arrays["traj_lengths"])
    require(
        len(states) == lengths.sum(),
        f"{path}: expected {lengths.sum()} rows in states, the sum of traj_lengths, found {len(states)}",
    )
    return Demonstrations(path, states, torch.empty(len(states), 0), lengths)


def _rows(path: Path, name: str, array: np.ndarray) -> Tensor:
    values = finite_float32(path, name, array)
    require(array.ndim in (1, 2), f"{path}: expected {name} of shape (steps, size), found {array.shape}")
    return torch.from_numpy(values).reshape(len(array), -1)


def _lengths(path: Path, array: np.ndarray) -> Tensor:
    values = finite_float32(path, "traj_lengths", array)
    require(values.squeeze().ndim <= 1, f"{path}: expected a list in traj_lengths, found shape {array.shape}")
    bad = values[(values < 0) | (values % 1 != 0)]
    require(not bad.size, f"{path}: expected whole step counts in traj_lengths, found {bad[:3]}")
    return torch.from_numpy(array.ravel().astype(np.int64))
