"""Telling whether tensors have changed, without moving them off their device."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor

# A tensor is summed in parts, which bounds the memory that a checksum needs.
_WORDS_AT_ONCE = 2**18
# Smaller tensors are cheaper to copy than to watch, and are not worth a file of their own.
_LARGE_BYTES = 2**20

Checksum = tuple[torch.Size, torch.dtype, int]


def is_large(tensors: Mapping[str, Tensor]) -> bool:
    return sum(tensor.nbytes for tensor in tensors.values()) >= _LARGE_BYTES


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, Checksum]:
    """Checksums are integer sums, and so alike on every device. The tensors must be dense."""
    sums = torch.stack([_weighted_sum(tensor) for tensor in tensors.values()]).tolist() if tensors else []
    return {name: (t.shape, t.dtype, total) for (name, t), total in zip(tensors.items(), sums, strict=True)}


def _weighted_sum(tensor: Tensor) -> Tensor:
    values = tensor.detach().resolve_conj().contiguous().reshape(-1)
    # The stride is set, since a single element counts as contiguous whatever its stride.
    content = values.as_strided(values.shape, (1,)).view(torch.uint8)
    total, factors = content.new_zeros((), dtype=torch.int64), _odd_factors(tensor.device)
    for part in content.split(8 * _WORDS_AT_ONCE):
        if len(part) % 8 or part.storage_offset() % 8 or not len(part):
            part = torch.cat([part, part.new_zeros(8 - len(part) % 8)])
        words = part.view(torch.int64)
        # Without the shift, an even number of changed sign bits would cancel.
        total = total * factors[-1] + (words >> 29).bitwise_xor_(words).mul_(factors[: len(words)]).sum()
    return total


@cache
def _odd_factors(device: torch.device) -> Tensor:
    drawn = torch.randint(
        2**62, (_WORDS_AT_ONCE + 2,), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    return (2 * drawn + 1).to(device)
