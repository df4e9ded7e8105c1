"""Cutting video into overlapping three-frame snippets, and splitting it so that no frame is in two splits."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from raytrain.toolkit import require

from .video import SNIPPET_FRAMES, Video

# An affine map fits any 3 frames exactly, and the best of many keypoints nearly fits a few more.
_FEWEST_TRACKED_SNIPPETS = 10


class Snippets(Dataset):
    """Every run of three frames within the given frames of each sequence.

    An item holds `frames` (3, C, H, W), its `sequence` and `start` in the file and, where the file has
    them, the first frame's `sites` (S, 2) in (y, x) order.
    """

    def __init__(self, video: Video, frames: dict[int, range]) -> None:
        self.video = video
        places = [
            (sequence, start) for sequence, own in frames.items() for start in own[: 1 - SNIPPET_FRAMES]
        ]
        self.places = torch.tensor(places, dtype=torch.int64).view(-1, 2)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: rows[0] for name, rows in self.get_batch(torch.tensor([index])).items()}

    def get_batch(self, indices: Tensor) -> dict[str, Tensor]:
        sequence, start = self.places[indices].T.contiguous()
        frames = self.video.snippets(sequence.tolist(), start.tolist())
        batch = {"frames": frames, "sequence": sequence, "start": start}
        return batch if self.video.sites is None else batch | {"sites": self.video.sites[sequence, start]}


def split(path: Path, video: Video, val_fraction: float, test_fraction: float) -> dict[str, Snippets]:
    """Split by whole sequences. Where those are too few to go round, cut each of them in time instead."""
    sequences, frames = np.arange(video.sizes["S"]), video.frames()
    fractions = {"val": val_fraction, "test": test_fraction} if test_fraction else {"val": val_fraction}
    parts = _parts(len(sequences), fractions)
    if all(sequences[part].size for part in parts.values()):
        # NumPy promises that RandomState's stream never changes, so neither does the split.
        shuffled = np.random.RandomState(0).permutation(sequences)
        splits = {
            name: Snippets(video, {n: frames[n] for n in sorted(shuffled[part].tolist())})
            for name, part in parts.items()
        }
    else:
        splits = {
            name: Snippets(video, {n: own[_parts(len(own), fractions)[name]] for n, own in frames.items()})
            for name in parts
        }
    for name, snippets in splits.items():
        fewest = 1 if name == "train" or video.sites is None else _FEWEST_TRACKED_SNIPPETS
        require(
            len(snippets) >= fewest,
            f"{path}: expected {fewest} or more three-frame snippets in the {name} split, "
            f"found {len(snippets)} in {len(sequences)} sequences of {video.sizes['F']} frames: "
            "add video, or change data.val_fraction and data.test_fraction",
        )
        if video.sites is not None and name != "train":
            counts = video.sites[tuple(snippets.places.T)].isfinite().all(2).sum(0)
            require(
                counts.min() >= fewest,
                f"{path}: expected every site in {fewest} or more snippets of the {name} split, "
                f"found site {counts.argmin()} in {counts.min()}: label more frames, or leave that site out",
            )
    return splits | {"predict": Snippets(video, frames)}


def _parts(total: int, fractions: dict[str, float]) -> dict[str, slice]:
    """Consecutive parts of `total` things: train first, with whatever the fractions leave."""
    counts = {name: round(fraction * total) for name, fraction in fractions.items()}
    stop = max(total - sum(counts.values()), 0)
    parts = {"train": slice(stop)}
    for name, count in counts.items():
        parts[name] = slice(stop, stop + count)
        stop += count
    return parts
