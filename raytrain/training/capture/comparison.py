"""Whether a replay has done what the step itself does from the same state."""

import torch
from torch import Tensor

from raytrain.training.records import Record

# Some kernels add in a changing order, and Adam enlarges that where a gradient is nearly 0.
_NUMBERS_TOLERANCE, _MOVEMENT_TOLERANCE = 1e-3, 0.05

# An outcome has the tensors that a step may write to, as it has left them, and its records.
Outcome = tuple[list[Tensor], list[Record]]


def is_same_step(before: list[Tensor], eager: Outcome, replayed: Outcome) -> bool:
    ours, theirs = (torch.cat([record.numbers for record in each[1]]) for each in (replayed, eager))
    is_close = _distance(replayed[0], eager[0]) <= _MOVEMENT_TOLERANCE * _distance(before, eager[0])
    return is_close and torch.allclose(ours, theirs, rtol=_NUMBERS_TOLERANCE, equal_nan=True)


def write(tensors: list[Tensor], values: list[Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=True):
        tensor.data.copy_(value)


@torch.no_grad()
def _distance(first: list[Tensor], second: list[Tensor]) -> float:
    """Counters are left out, as they move alike whatever was computed."""
    pairs = [(a, b) for a, b in zip(first, second, strict=True) if a.ndim and a.is_floating_point()]
    return sum(float((a.cpu().float() - b.float()).nan_to_num().square().sum()) for a, b in pairs) ** 0.5
