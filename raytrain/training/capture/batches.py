"""A step's batches on the GPU, as a graph takes them, and sharing them between the trials of a pack."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from raytrain.data.batch_loader import BatchLoader, Piece
from raytrain.data.containers import leaves, mapped
from raytrain.model.devices import memory_bytes
from raytrain.training.capture.own_stream import OwnStream
from raytrain.training.capture.tracing import DeviceUse

# A worker keeps batches in this share of the GPU's memory. A tiny tensor still costs the host memory.
_MEMORY_SHARE, _LEAST_TENSOR_BYTES = 1 / 32, 4096


class Batches:
    """The micro-batches of one step. Other trials may use them too, so a family gets only copies."""

    def __init__(self, pieces: list[Piece], items: int) -> None:
        self.pieces, self.items = pieces, items
        parts = leaves([piece.batch for piece in pieces])
        self.tensors = [part for part in parts if isinstance(part, Tensor)]
        is_plain = all(
            part.layout == torch.strided and not part.is_cpu
            if isinstance(part, Tensor)
            else isinstance(part, bool | int | float | str | None)
            for part in parts
        )
        # The form is everything but the tensors' values. It is None if a graph cannot take the batches.
        self.form = repr([(_form(piece.batch), piece.share) for piece in pieces]) if is_plain else None
        # torch copies a list of tensors with one kernel if they have one dtype.
        self._by_dtype: dict[torch.dtype, list[Tensor]] = {}
        for tensor in self.tensors:
            self._by_dtype.setdefault(tensor.dtype, []).append(tensor.detach())

    def rebuilt(self, function: Callable[[Tensor], Tensor]) -> list[Piece]:
        return [Piece(_rebuilt(piece.batch, function), piece.share) for piece in self.pieces]

    def fill_from(self, other: "Batches") -> None:
        """Copies the values of batches that have the same form."""
        for dtype, tensors in self._by_dtype.items():
            torch._foreach_copy_(tensors, other._by_dtype[dtype])


class SharedBatches:
    """Equal trials get equal batches at a step, so the first to come there loads them for all.

    Nothing is dropped while trials run, since another stream may be about to read it.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[object, int], tuple[Batches, Any]] = {}
        self._bytes = 0

    def load(self, key: object, step: int, loader: BatchLoader, own: OwnStream) -> Batches:
        """`key` stands for all that the batches follow from, besides the step and the trial's tensors."""
        if kept := self._kept.get((key, step)):
            loader.seed_globals(step)
            own.stream.wait_event(kept[1])
            return kept[0]
        if self._bytes > _MEMORY_SHARE * memory_bytes(loader.device):
            return Batches(loader.micro_batches(step), loader.items)
        with DeviceUse() as device_use:
            pieces = loader.host_batches(step)
        batches = Batches(loader.uploaded(pieces), loader.items)
        # A `draw` that looks at the model gives each trial other batches.
        if batches.form and not device_use.is_found:
            self._kept[key, step] = batches, own.stream.record_event()
            self._bytes += sum(max(tensor.nbytes, _LEAST_TENSOR_BYTES) for tensor in batches.tensors)
        return batches


def _rebuilt(batch: Any, function: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(batch, Tensor):
        return function(batch)
    return mapped(batch, lambda part: _rebuilt(part, function))


def _form(batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return batch.shape, batch.dtype, batch.stride()
    parts: list[Any] = []
    mapped(batch, lambda part: parts.append(_form(part)))
    return type(batch), list(batch) if isinstance(batch, Mapping) else None, parts or batch
