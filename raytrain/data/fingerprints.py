"""Telling one data set from another by its files and a few of its items."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from raytrain import seeds
from raytrain.config.paths import files_under
from raytrain.data.containers import leaves
from raytrain.data.datasets import Data, batch_getter, first_items, is_plain_tensors, is_sampled, is_stream

# A checksum samples fewer items of a lazy dataset, since each may be slow to read.
_ITEMS_IN_MEMORY = 256
_LAZY_ITEMS = 8
# Files beyond this budget are compared by name and size only, since hashing them would delay each start.
_HASHED_BYTES = 256 * 2**20


def digest_of(paths: Iterable[Path], salt: str = "") -> str:
    """A hash of the files at `paths`, which stays the same if they are moved."""
    digest = hashlib.sha256(salt.encode())
    budget = _HASHED_BYTES
    for path in paths:
        for file in files_under(path):
            size = file.stat().st_size
            digest.update(f"{file.relative_to(path)}\0{size}\0".encode(errors="replace"))
            if size <= budget:
                digest.update(file.read_bytes())
                budget -= size
    return digest.hexdigest()[:16]


def checksum_of(splits: Mapping[str, Data]) -> str:
    """Each split's size and a sum over evenly spaced items, rounded so that different CPUs agree."""
    parts = []
    for name, data in sorted(splits.items()):
        if is_stream(data):
            # A stream is not read here, since that would advance it and each rank may have other items.
            parts.append(f"{name} stream")
            continue
        data = data.dataset if is_sampled(data) else data
        total = _sum_of_items(data)
        # The sum is left out if it varies, as it does when an augmentation has its own generator.
        is_deterministic = is_plain_tensors(data) or total == _sum_of_items(data)
        parts.append(f"{name} {len(data)} {total if is_deterministic else 'random'}")
    return ", ".join(parts)


def stream_checksum(splits: Mapping[str, Data]) -> str:
    """A sum over the first items of each stream, which advances the streams."""
    seeds.seed_globals(0)
    streams = [first_items(data, _LAZY_ITEMS) for _, data in sorted(splits.items()) if is_stream(data)]
    return "".join(f" {sum(_magnitude(leaves(item)) for item in items):.5g}" for items in streams)


def _sum_of_items(data: Data) -> str:
    count = min(len(data), _ITEMS_IN_MEMORY if batch_getter(data) else _LAZY_ITEMS)
    seeds.seed_globals(0)
    total = sum((1 + n / count) * _magnitude(data[n * len(data) // count]) for n in range(count))
    return f"{total:.5g}"


def _magnitude(item: Any) -> float:
    total = 0.0
    for leaf in pytree.tree_leaves(item):
        if isinstance(leaf, torch.Tensor):
            total += float((leaf.abs() if leaf.is_complex() else leaf).double().abs().nansum())
        elif (
            isinstance(leaf, np.ndarray | np.number | int | float) and np.asarray(leaf).dtype.kind in "fiubc"
        ):
            total += float(np.nansum(np.abs(leaf), dtype=np.float64))
    return total
