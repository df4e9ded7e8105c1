"""Turning the items of a split into batches. A split is a map-style dataset, a stream or a `DataLoader`.

A dataset may have three optional methods:

- `get_batch(indices)` returns a whole batch, which is faster than collating items. It is not used if a
  subclass overrides only `__getitem__`;
- `collate(items)` replaces torch's default collation;
- `item_shapes()` gives one hashable per item, and only items with equal ones share a batch.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from copy import copy, deepcopy
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

from raytrain.data.containers import row_count
from raytrain.errors import require

# A split has the type Any, since torch's Dataset type declares no length.
Data = Any
# A batch is whatever collation returns. It can be split by rows if its tensors share their first dimension.
Batch = Any

_NO_ITEMS = "a split gives no items: a stream must start again each time it is read"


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
    # index_select is several times as fast as tensor[indices]. The data may be on a GPU already.
    return tensor.index_select(0, indices if tensor.is_cpu else indices.to(tensor.device))


def is_indexed(data: Data) -> bool:
    """Whether `data` is a map-style dataset."""
    return not isinstance(data, IterableDataset | DataLoader)


def gives_ready_batches(data: Data) -> bool:
    """Whether `data` is a loader whose batches cannot be rebuilt from its sampler and its dataset."""
    if not isinstance(data, DataLoader):
        return False
    owner = next(cls for cls in type(data).__mro__ if "__iter__" in vars(cls))
    return data.batch_sampler is None or owner.__name__ not in ("DataLoader", "StatefulDataLoader")


def is_sampled(data: Data) -> bool:
    """Whether `data` is a loader that takes batches of indices from a map-style dataset."""
    return isinstance(data, DataLoader) and is_indexed(data.dataset) and not gives_ready_batches(data)


def is_stream(data: Data) -> bool:
    return not (is_indexed(data) or is_sampled(data))


def length_of(data: Data) -> int | None:
    try:
        return len(data)
    except TypeError:
        return None


class _Items(list):
    """Items that were taken from a split, with that split's collate function."""

    collate: Callable[[list[Any]], Batch]


def first_items(data: Data, count: int) -> Data:
    """The first `count` items as a map-style dataset, or a loader of one batch if batches come ready-made."""
    if is_indexed(data):
        return Subset(data, range(min(len(data), count)))
    if gives_ready_batches(data):
        return DataLoader(_Items(islice(data, 1)), batch_size=None, collate_fn=lambda batch: batch)  # type: ignore[arg-type]
    if is_sampled(data):
        sampler = deepcopy(data.batch_sampler, {id(data.dataset): data.dataset})
        indices = (index for batch in sampler for index in batch)
        items = _Items(data.dataset[index] for index in islice(indices, count))
    else:
        stream: Data = data.dataset if isinstance(data, DataLoader) else data
        items = _Items(islice(stream, count))
    items.collate = partial(collate, data)
    return items


def is_plain_tensors(data: Data) -> bool:
    """Whether items are rows of tensors in memory, so that reading them runs none of the user's code."""
    while type(data) is Subset:
        data = data.dataset
    return type(data) in (Arrays, TensorDataset, Tensor)


def batch_getter(data: Data) -> Callable[[Tensor], Batch] | None:
    """A function from indices to a batch, or None if the dataset's items must be collated."""
    # Types are compared exactly, since a subclass may transform items in __getitem__.
    if type(data) is TensorDataset:
        return lambda indices: [_rows(tensor, indices) for tensor in data.tensors]
    if type(data) is Tensor:
        return lambda indices: _rows(data, indices)
    if type(data) is Subset and (parent := batch_getter(data.dataset)):
        whole: Data = data.dataset
        if isinstance(span := data.indices, range):
            return lambda indices: parent((span.start + indices % len(span) * span.step) % len(whole))
        chosen = torch.as_tensor(data.indices) % len(whole)
        return lambda indices: parent(chosen[indices])
    for cls in type(data).__mro__:
        if "get_batch" in vars(cls):
            return data.get_batch
        # An inherited or forwarded get_batch is not used, since it would bypass this __getitem__.
        if "__getitem__" in vars(cls):
            break
    return None


def collate(data: Data, items: list[Any]) -> Batch:
    if isinstance(data, DataLoader):
        return data.collate_fn(items)
    while isinstance(data, Subset) and not hasattr(data, "collate"):
        data = data.dataset
    return getattr(data, "collate", default_collate)(items)


def take(data: Data, indices: Tensor) -> Batch:
    """The batch of the items at `indices`. It shares no memory with the dataset."""
    return _batch_reader(data)(indices)


def _batch_reader(data: Data) -> Callable[[Tensor], Batch]:
    return batch_getter(data) or (lambda indices: collate(data, [data[index] for index in indices.tolist()]))


def shape_groups(data: Data) -> list[Sequence[int]]:
    """The indices of all items, in groups that can share a batch."""
    shapes = item_shapes(data)
    if shapes is None:
        return [range(len(data))]
    groups: dict[Hashable, list[int]] = {}
    for index, shape in enumerate(shapes):
        groups.setdefault(shape, []).append(index)
    return list(groups.values())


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
    """Yields every item exactly once, as (indices, batch). A loader keeps its own batch size."""
    if is_indexed(data):
        read_batch = _batch_reader(data)
        for group in shape_groups(data):
            for start in range(0, len(group), batch_size):
                indices = torch.tensor(group[start : start + batch_size])
                yield indices, read_batch(indices)
        return
    taken = 0
    for size, batch in _counted_batches(data, batch_size):
        yield torch.arange(taken, taken := taken + size), batch
    require(taken, _NO_ITEMS)


def _counted_batches(data: Data, batch_size: int) -> Iterator[tuple[int, Batch]]:
    if not isinstance(data, DataLoader):
        yield from ((len(items), collate(data, items)) for items in item_chunks(data, batch_size))
        return
    owners = [data, data.sampler, getattr(data.batch_sampler, "sampler", None)]
    generators = [
        g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)
    ]
    with ExitStack() as stack:
        # The loader's generators are restored, so that each evaluation gets the same batches.
        for generator in generators:
            stack.callback(generator.set_state, generator.get_state())
        if gives_ready_batches(data):
            yield from ((row_count(batch), batch) for batch in data)
        else:
            loader = copy(data)
            # The copy starts new workers, since persistent ones would keep the old collate function.
            vars(loader)["persistent_workers"] = False
            loader.collate_fn = partial(_collate_and_count, data.collate_fn)
            yield from loader


def _collate_and_count(collate_items: Callable[[list[Any]], Batch], items: list[Any]) -> tuple[int, Batch]:
    return len(items), collate_items(items)


def item_chunks(data: Data, count: int) -> Iterator[Data]:
    """Cuts a stream into map-style datasets of `count` items. Any other split is yielded whole."""
    if not isinstance(data, IterableDataset):
        yield data
        return
    stream = iter(data)
    require(items := _Items(islice(stream, count)), _NO_ITEMS)
    while items:
        items.collate = partial(collate, data)
        yield items
        items = _Items(islice(stream, count))
