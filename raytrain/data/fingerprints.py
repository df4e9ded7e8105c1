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

_ITEMS_IN_MEMORY = 256
_ITEMS = 8
# Beyond this, files are told apart by name and size, and by the items of the checksum.
_HASHED_BYTES = 256 * 2**20


def digest_of(paths: Iterable[Path], salt: str = "") -> str:
    """Changes with the files at these paths, but not with where they lie."""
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
    """Sizes, and a sum over evenly spaced items that is rounded enough to agree between processors."""
    parts = []
    for name, data in sorted(splits.items()):
        if is_stream(data):
            # Reading would move it on, and each rank may have items of its own.
            parts.append(f"{name} stream")
            continue
        data = data.dataset if is_sampled(data) else data
        total = _sum_of_items(data)
        # An augmentation with a generator of its own gives other items each time, which is no fault.
        is_steady = is_plain_tensors(data) or total == _sum_of_items(data)
        parts.append(f"{name} {len(data)} {total if is_steady else 'random'}")
    return ", ".join(parts)


def stream_checksum(splits: Mapping[str, Data]) -> str:
    """A sum over the first items of each stream, which this moves on."""
    seeds.seed_globals(0)
    streams = [first_items(data, _ITEMS) for _, data in sorted(splits.items()) if is_stream(data)]
    return "".join(f" {sum(_magnitude(leaves(item)) for item in items):.5g}" for items in streams)


def _sum_of_items(data: Data) -> str:
    count = min(len(data), _ITEMS_IN_MEMORY if batch_getter(data) else _ITEMS)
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
