"""The buffers in a family's state dict, and which of them an EMA averages."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from raytrain.errors import require
from raytrain.model.tensor_files import Tensors, assign

_SMALL_BYTES = 2**16


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.element_size() >= 4 else tensor.float()


class Buffers:
    def __init__(self, family: nn.Module) -> None:
        stored = family.state_dict()
        for name, value in stored.items():
            require(isinstance(value, Tensor), f"{name} in the state dict is no tensor: keep it in a buffer")
        self._family, self._names = family, set(stored)
        # Buffers are looked up on each use, since a module may assign a new tensor to a buffer.
        self._homes: dict[str, Any] = {
            name: (family.get_submodule(name.rpartition(".")[0])._buffers, name.rpartition(".")[2])
            for name, _ in family.named_buffers()
            if name in stored
        }
        # Integers and tensors that hold infinities, such as attention masks, have no meaningful average.
        self._averaged: dict[str, dict[str, torch.Size]] = {}
        for name, buffer in self.dense().items():
            if buffer.is_floating_point() and buffer.isfinite().all():
                self._averaged.setdefault(f"buffers/{buffer.dtype}", {})[name] = buffer.shape

    def live(self) -> Tensors:
        return {name: home[key] for name, (home, key) in self._homes.items()}

    def dense(self) -> Tensors:
        return {name: buffer for name, buffer in self.live().items() if buffer.layout == torch.strided}

    def copies(self) -> Tensors:
        live = self.dense()
        copies = {name: torch.empty_like(buffer) for name, buffer in live.items()}
        _assign_all(copies, live)
        return copies

    def write(self, values: Mapping[str, Tensor]) -> None:
        _assign_all(self.live(), values)

    def refuse_new(self) -> None:
        new = min(self._family.state_dict().keys() - self._names, default=None)
        require(
            not new, f"{new} is new in the state dict, and no checkpoint would hold it: make it in __init__"
        )

    def averaged_values(self) -> Tensors:
        """One flat tensor for each dtype. A buffer that has changed its size keeps its place, with zeros."""
        live, values = self.live() if self._averaged else {}, {}
        for group, shapes in self._averaged.items():
            parts = [
                live[n] if live[n].shape == shape else live[n].new_zeros(shape) for n, shape in shapes.items()
            ]
            values[group] = at_least_float32(torch.cat([part.detach().reshape(-1) for part in parts]))
        return values

    def write_averages(self, averages: Mapping[str, Tensor]) -> None:
        live = self.live()
        for group, shapes in self._averaged.items():
            pieces = averages[group].split([shape.numel() for shape in shapes.values()])
            unit_vectors = _are_unit_vectors([live[name] for name in shapes])
            parts = zip(shapes.items(), pieces, unit_vectors, strict=True)
            self.write(
                {
                    name: piece.view(shape)
                    for (name, shape), piece, is_unit_vector in parts
                    if live[name].shape == shape and not is_unit_vector
                }
            )


class BufferBackup:
    """The buffers as they were before the latest update, or before the first that was not finite."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        # Small buffers of one dtype lie in one flat tensor, so that a step needs few kernels.
        self.flats: dict[object, Tensor] = {}
        self._shapes: dict[object, dict[str, torch.Size]] = {}

    def keep(self, halted: Tensor) -> None:
        groups: dict[object, Tensors] = {}
        for name, buffer in self._buffers.dense().items():
            groups.setdefault((buffer.dtype, buffer.nbytes > _SMALL_BYTES and name), {})[name] = (
                buffer.detach()
            )
        for key, group in groups.items():
            parts = [buffer.reshape(-1) for buffer in group.values()]
            flat, shapes = torch.cat(parts) if parts[1:] else parts[0], {n: b.shape for n, b in group.items()}
            if shapes == self._shapes.get(key):
                torch.where(halted.bool(), self.flats[key], flat, out=self.flats[key])
            else:
                self.flats[key], self._shapes[key] = flat.clone(), shapes
        for key in self.flats.keys() - groups.keys():
            del self.flats[key], self._shapes[key]

    def restore(self) -> None:
        for key, shapes in self._shapes.items():
            pieces = self.flats[key].split([shape.numel() for shape in shapes.values()])
            self._buffers.write({n: piece.view(shapes[n]) for n, piece in zip(shapes, pieces, strict=True)})


@torch.no_grad()
def _assign_all(live: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    """A model may have hundreds of buffers, and torch copies all of one dtype with one kernel."""
    pairs: dict[torch.dtype, list[tuple[Tensor, Tensor]]] = {}
    for name, value in values.items():
        own = live[name]
        if (own.shape, own.dtype, own.device) == (value.shape, value.dtype, value.device):
            pairs.setdefault(own.dtype, []).append((own.data, value))
        else:
            assign(own, value)
    for alike in pairs.values():
        torch._foreach_copy_([own for own, _ in alike], [value for _, value in alike])


@torch.no_grad()
def _are_unit_vectors(buffers: list[Tensor]) -> list[bool]:
    """Finds unit vectors, whose average is too short. Hand-written spectral norms have no class to go by."""
    tolerance = max(1e-5, 2 * torch.finfo(buffers[0].dtype).eps)
    norms = torch.stack(torch._foreach_norm(buffers, dtype=torch.float64)).tolist()
    return [b.numel() > 1 and abs(norm - 1) < tolerance for b, norm in zip(buffers, norms, strict=True)]
