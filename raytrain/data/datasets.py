"""Turning items of a map-style dataset into batches.

A dataset may have three optional methods:

- `get_batch(indices)` returns a whole batch, which spares collating item by item, unless a subclass
  overrides `__getitem__` alone;
- `collate(items)` replaces torch's default collation;
- `item_shapes()` gives one hashable per item, and only items with equal ones share a batch.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

from raytrain.errors import require

# Any object with __len__ and __getitem__; torch's Dataset type declares no length.
Data = Any
# Tensors that share their first dimension, alone or in tuples, lists and dicts.
Batch = Any


class Arrays(Dataset):
    """Named tensors in memory, one row per item. Items and batches are dicts."""

    def __init__(self, **tensors: Tensor) -> None:
        lengths = {name: len(tensor) for name, tensor in tensors.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"tensors must have one length, got {lengths}")
        self.tensors = tensors

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {name: tensor[index] for name, tensor in self.tensors.items()}

    def get_batch(self, indices: Tensor) -> dict[str, Tensor]:
        return {name: _rows(tensor, indices) for name, tensor in self.tensors.items()}


def _rows(tensor: Tensor, indices: Tensor) -> Tensor:
    # Several times as fast as tensor[indices]. The data may be on a GPU already.
    return tensor.index_select(0, indices if tensor.is_cpu else indices.to(tensor.device))


def is_plain_tensors(data: Data) -> bool:
    """Whether items are rows of tensors in memory, which no code of the user's touches."""
    while type(data) is Subset:
        data = data.dataset
    return type(data) in (Arrays, TensorDataset, Tensor)


def batch_getter(data: Data) -> Callable[[Tensor], Batch] | None:
    """A function from indices to a batch, where the dataset can do without collation."""
    # Exact types: a subclass may transform items in __getitem__.
    if type(data) is TensorDataset:
        return lambda indices: [_rows(tensor, indices) for tensor in data.tensors]
    if type(data) is Tensor:
        return lambda indices: _rows(data, indices)
    if type(data) is Subset and (parent := batch_getter(data.dataset)):
        whole: Data = data.dataset
        chosen = torch.as_tensor(data.indices) % len(whole)
        return lambda indices: parent(chosen[indices])
    for cls in type(data).__mro__:
        if "get_batch" in vars(cls):
            return data.get_batch
        # An inherited or forwarded get_batch knows nothing of this __getitem__.
        if "__getitem__" in vars(cls):
            break
    return None


def collate(data: Data, items: list[Any]) -> Batch:
    while isinstance(data, Subset) and not hasattr(data, "collate"):
        data = data.dataset
    return getattr(data, "collate", default_collate)(items)


def take(data: Data, indices: Tensor) -> Batch:
    """The batch of the items at `indices`. It shares no memory with the dataset."""
    return _taker(data)(indices)


def _taker(data: Data) -> Callable[[Tensor], Batch]:
    return batch_getter(data) or (lambda indices: collate(data, [data[index] for index in indices.tolist()]))


def shape_groups(data: Data) -> list[Tensor]:
    """The indices of all items, in groups that can share a batch."""
    shapes = item_shapes(data)
    if shapes is None:
        return [torch.arange(len(data))]
    groups: dict[Hashable, list[int]] = {}
    for index, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(index)
    return [torch.tensor(group) for group in groups.values()]


def item_shapes(data: Data) -> list[Hashable] | None:
    if hasattr(data, "item_shapes") and (shapes := data.item_shapes()) is not None:
        shapes = list(shapes)
        require(
            len(shapes) == len(data),
            f"{type(data).__name__}.item_shapes must give one shape for each of {len(data)} items, "
            f"got {len(shapes)}",
        )
        return shapes
    if isinstance(data, Subset) and (shapes := item_shapes(data.dataset)) is not None:
        return [shapes[index] for index in data.indices]
    return None


def in_order(data: Data, batch_size: int) -> Iterator[tuple[Tensor, Batch]]:
    """Every item exactly once, as (indices, batch)."""
    taker = _taker(data)
    for group in shape_groups(data):
        for indices in group.split(batch_size):
            yield indices, taker(indices)


def to_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True)
        # Such as a tokenizer's output or a batch of graphs.
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return pytree.tree_map(move, batch)


def select_rows(batch: Batch, rows: Tensor, size: int) -> Batch:
    """Rows of a batch of `size` items. Values without that first dimension pass through."""
    if isinstance(batch, Tensor):
        return batch[rows] if batch.ndim and len(batch) == size else batch
    if isinstance(batch, Mapping):
        return {name: select_rows(value, rows, size) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        if len(batch) == size and all(isinstance(value, str) for value in batch):
            return [batch[row] for row in rows.tolist()]
        parts = [select_rows(value, rows, size) for value in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    return batch
