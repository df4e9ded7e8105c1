"""The embedded simulations, made by scripts/pack_flow.py."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from raytrain.toolkit import Arrays, read_arrays

PACK = Path(__file__).parent / "data" / "channel.npz"
RESOLUTION = 1 / 256
_HELD_OUT = 40


def encode(fields: np.ndarray) -> np.ndarray:
    """Differences along x in units of RESOLUTION, which compress far better than the smooth fields."""
    return np.diff(np.round(fields / RESOLUTION), prepend=0).astype(np.int16)


def embedded_splits() -> dict[str, Arrays]:
    differences = torch.from_numpy(read_arrays(PACK)["differences"])
    fields = differences.float().cumsum(-1) * RESOLUTION  # (simulations, SDF u v, H, W)
    val, test, train = fields.tensor_split([_HELD_OUT, 2 * _HELD_OUT])
    # The channel is symmetric, so the mirror image of a solution is one too.
    mirrored = train.flip(-2) * torch.tensor([1, 1, -1]).view(3, 1, 1)
    return {"train": _levels(torch.cat([train, mirrored])), "val": _levels(val), "test": _levels(test)}


def _levels(fields: Tensor) -> Arrays:
    tensors = {}
    for level, pooled in enumerate([avg_pool2d(fields, 4), avg_pool2d(fields, 2), fields]):
        tensors[f"sdf{level}"] = pooled[:, :1].contiguous()
        tensors[f"flow{level}"] = pooled[:, 1:].contiguous()
    return Arrays(**tensors)
