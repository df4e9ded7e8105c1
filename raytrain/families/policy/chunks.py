"""Cutting trajectories into histories and action chunks, and splitting them."""

import copy
import logging
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from raytrain.toolkit import checked_suffix, require

from .demonstrations import Demonstrations, read_demonstrations, read_states
from .normalization import NORMALIZATION_FILE, Normalization
from .settings import NUMPY_SUFFIXES, PolicyConfig, PolicyDataConfig

EMBEDDED = Path(__file__).parent / "data"


class Chunks(Dataset):
    """One item per step of the chosen trajectories at which a whole chunk starts.

    Where none are chosen, one item per step of all: late chunks repeat the trajectory's last action.
    """

    def __init__(
        self, source: Demonstrations, chosen: Tensor | None, model: PolicyConfig, limits: Normalization | None
    ) -> None:
        # Raw states wait for the limits of the model that is to read them.
        self.source, self.is_raw = source, False
        self.history = torch.arange(1 - model.history_steps, 1)
        self.chunk = torch.arange(model.chunk_steps)
        # Items carry the limits, since wrappers such as Subset pass on nothing else.
        self.limits = limits.tensors() if limits else {}

        trajectory = torch.repeat_interleave(source.lengths)
        steps = torch.arange(len(trajectory))
        last = source.lengths.cumsum(0)[trajectory] - 1
        first = last + 1 - source.lengths[trajectory]
        self.bounds = torch.stack([first, steps, last], 1)
        if chosen is not None:
            self.bounds = self.bounds[torch.isin(trajectory, chosen) & (steps + self.chunk[-1] <= last)]

    def scaled_by(self, limits: Normalization) -> "Chunks":
        chunks = copy.copy(self)
        chunks.source, chunks.is_raw = self.source.scaled_by(limits), False
        return chunks

    def __len__(self) -> int:
        return len(self.bounds)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.get_batch(torch.tensor([index])).items()}

    def get_batch(self, indices: Tensor) -> dict[str, Tensor]:
        first, step, last = self.bounds[indices].split(1, dim=1)
        return {
            "observations": self.source.states[torch.maximum(step + self.history, first)],
            "actions": self.source.actions[torch.minimum(step + self.chunk, last)],
            "previous_action": self.source.actions[torch.maximum(step - 1, first)],
            **{name: limit.expand(len(indices), -1).clone() for name, limit in self.limits.items()},
        }


def load_splits(data: PolicyDataConfig, settings: PolicyConfig) -> dict[str, Chunks]:
    given = data.path or EMBEDDED
    path = _main_file(given)
    source = read_demonstrations(path, data.max_trajectories)
    normalization = _limits(data, path, *source.sizes) or (source.limits() if data.normalize else None)

    def scaled(given: Demonstrations) -> Demonstrations:
        if data.normalize and normalization:
            return given.scaled_by(normalization)
        given.require_scaled()
        return given

    source = scaled(source)
    usable = _long_enough(source, settings.chunk_steps)
    if (given / "val.npz").is_file():
        val = read_demonstrations(given / "val.npz")
        require(
            val.sizes == source.sizes,
            f"{val.path}: expected state and action sizes {source.sizes} as in train.npz, found {val.sizes}",
        )
        parts = {"train": (source, usable), "val": (scaled(val), _long_enough(val, settings.chunk_steps))}
    else:
        parts = {name: (source, chosen) for name, chosen in _split(path, usable, data).items()}
    splits = {name: Chunks(*part, settings, normalization) for name, part in parts.items()}
    return {**splits, "predict": Chunks(source, None, settings, normalization)}


def load_unsplit(data: PolicyDataConfig, settings: PolicyConfig) -> Chunks:
    """Every step of a file that needs no `actions`."""
    source = read_states(_main_file(data.path or EMBEDDED))
    normalization = _limits(data, source.path, source.states.shape[1], None)
    chunks = Chunks(source, None, settings, normalization)
    chunks.is_raw = data.normalize
    return chunks


def _main_file(given: Path) -> Path:
    path = given / "train.npz" if given.is_dir() else given
    require(path.is_file(), f"{path}: no such file; data.path must be an npz file or a folder with train.npz")
    checked_suffix(path, "demonstrations", NUMPY_SUFFIXES)
    return path


def _limits(data: PolicyDataConfig, path: Path, states: int, actions: int | None) -> Normalization | None:
    file = data.normalization_path or path.with_name(NORMALIZATION_FILE)
    return Normalization.read(file, states, actions) if data.normalization_path or file.exists() else None


def _long_enough(source: Demonstrations, chunk_steps: int) -> Tensor:
    (trajectories,) = torch.where(source.lengths >= chunk_steps)
    require(
        len(trajectories),
        f"{source.path}: expected a trajectory of at least model.chunk_steps ({chunk_steps}) steps, "
        f"found at most {source.lengths.max()}",
    )
    return trajectories


def _split(path: Path, trajectories: Tensor, data: PolicyDataConfig) -> dict[str, Tensor]:
    """Whole trajectories, since neighbouring chunks overlap. The order is the same for every seed."""
    count = len(trajectories)
    val, test = (
        max(1, round(count * data.val_fraction)) if data.val_fraction else 0,
        round(count * data.test_fraction),
    )
    require(
        val + test < count,
        f"{path}: expected more than {val + test} trajectories as long as a chunk, "
        f"to hold out whole ones, found {count}",
    )
    shuffled = trajectories[torch.randperm(count, generator=torch.Generator().manual_seed(0))]
    parts = {"train": shuffled[val + test :], "val": shuffled[:val], "test": shuffled[val : val + test]}
    if not val:
        logging.getLogger("raytrain").warning(
            "data.val_fraction is 0, so scores are on the training trajectories and cannot show overfitting"
        )
        parts["val"] = parts["train"]
    return {name: chosen for name, chosen in parts.items() if len(chosen)}
