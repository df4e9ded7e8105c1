"""Batches in any usual container: tuples, lists, dicts and their subclasses, `UserDict`s and dataclasses."""

import copy
import hashlib
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from raytrain.errors import InputError


def mapped(batch: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of the container with `function` applied to each entry. Any other value is returned as it is."""
    if isinstance(batch, MutableMapping):
        copied = copy.copy(batch) if isinstance(batch, dict) or hasattr(batch, "__copy__") else dict(batch)
        for name, part in batch.items():
            copied[name] = function(part)
        # Some dicts are their own `__dict__` to allow attribute access, and the copy must be so too.
        if isinstance(batch, dict) and getattr(batch, "__dict__", None) is batch:
            copied.__dict__ = copied  # type: ignore[assignment]
        return copied
    if isinstance(batch, Mapping):
        return {name: function(part) for name, part in batch.items()}
    if is_dataclass(batch) and not isinstance(batch, type):
        instance = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(instance, field.name, function(getattr(batch, field.name)))
        return instance
    if isinstance(batch, list | tuple) and not isinstance(batch, PackedSequence):
        parts = [function(part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch


def leaves(batch: Any) -> list[Any]:
    if isinstance(batch, PackedSequence):
        return [batch.data]
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    elif is_dataclass(batch) and not isinstance(batch, type):
        batch = [getattr(batch, field.name) for field in fields(batch)]
    return [leaf for part in batch for leaf in leaves(part)] if isinstance(batch, list | tuple) else [batch]


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True)
    # A tokenizer's output, a packed sequence and a batch of graphs know how to move themselves.
    if callable(getattr(type(batch), "to", None)):
        return batch.to(device)
    return mapped(batch, lambda part: to_device(part, device))


def select_rows(batch: Any, rows: Tensor, size: int) -> Any:
    """Selects `rows` from a batch of `size` items. Values without that first dimension pass through."""
    if isinstance(batch, Tensor):
        return batch[rows] if batch.ndim and len(batch) == size else batch
    if isinstance(batch, PackedSequence):
        raise InputError("a PackedSequence has no rows to divide: pad in `collate`, and pack in `forward`")
    if isinstance(batch, list | tuple) and len(batch) == size and all(isinstance(v, str) for v in batch):
        return [batch[row] for row in rows.tolist()]
    return mapped(batch, lambda part: select_rows(part, rows, size))


def row_count(batch: Any) -> int:
    """The number of items in a ready-made batch, which is taken to be the length of its first array."""
    return next((len(leaf) for leaf in leaves(batch) if getattr(leaf, "ndim", 0)), 1)


def digest(batch: Any) -> str | None:
    """A hash of the batch's arrays, numbers and text, or None if it holds none of those."""
    parts = []
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            parts.append(leaf.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            parts.append(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float | np.number):
            parts.append(repr(leaf).encode())
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16] if parts else None
