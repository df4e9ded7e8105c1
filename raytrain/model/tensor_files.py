"""Tensors as safetensors files. The format lacks two kinds, which are stored in parts with marked names."""

from collections.abc import Iterator, Mapping

import safetensors.torch
import torch
from torch import Tensor

Tensors = dict[str, Tensor]

_SMALL_BYTES = 2**18
_MARK = "#"
_SPARSE = ("sparse_coo", "sparse_csr", "sparse_csc")


def cpu_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy that shares no memory, as a safetensors file needs it."""
    copy = tensor.detach().to("cpu", copy=True)
    return copy.contiguous() if copy.layout == torch.strided else copy


def cpu_copies(tensors: Mapping[str, Tensor]) -> Tensors:
    copies = dict(each_cpu_copy(tensors))
    return {name: copies[name] for name in tensors}


def each_cpu_copy(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The `cpu_copy` of each, in any order. Small ones leave a GPU together, since each trip waits for it."""
    small: dict[tuple, Tensors] = {}
    for name, tensor in tensors.items():
        if tensor.is_cpu or tensor.layout != torch.strided or tensor.nbytes > _SMALL_BYTES:
            yield name, cpu_copy(tensor)
        else:
            small.setdefault((tensor.device, tensor.dtype), {})[name] = tensor.detach()
    for group in small.values():
        joined = torch.cat([tensor.reshape(-1) for tensor in group.values()]).cpu()
        parts = joined.split([tensor.numel() for tensor in group.values()])
        for (name, tensor), part in zip(group.items(), parts, strict=True):
            yield name, part.view(tensor.shape).clone()


def dense_parts(tensor: Tensor) -> Tensors:
    """The tensors that safetensors can store in its place, by the suffix of their names."""
    if tensor.layout != torch.strided:
        entries, kind = tensor.to_sparse_coo().coalesce(), _MARK + str(tensor.layout).removeprefix("torch.")
        parts = {
            "indices": entries.indices(),
            "values": entries.values(),
            "shape": torch.tensor(tensor.shape),
        }
        return {f"{kind}.{name}": part.contiguous() for name, part in parts.items()}
    return (
        {f"{_MARK}complex": torch.view_as_real(tensor)} if tensor.dtype == torch.complex128 else {"": tensor}
    )


def to_bytes(copies: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    parts = {
        name + mark: part for name, tensor in copies.items() for mark, part in dense_parts(tensor).items()
    }
    return safetensors.torch.save(parts, metadata)


def from_bytes(content: bytes) -> Tensors:
    parts = safetensors.torch.load(content)
    for marked in [name for name in parts if _MARK in name]:
        name, _, kind = marked.rpartition(_MARK)
        if kind == "complex":
            parts[name] = torch.view_as_complex(parts.pop(marked))
        elif (layout := kind.removesuffix(".shape")) in _SPARSE:
            indices, values, shape = (
                parts.pop(f"{name}{_MARK}{layout}.{p}") for p in ("indices", "values", "shape")
            )
            entries = torch.sparse_coo_tensor(indices, values, shape.tolist(), check_invariants=True)
            parts[name] = entries.coalesce().to_sparse(layout=getattr(torch, layout))
    return parts


def assign(live: Tensor, value: Tensor) -> None:
    """Copy in place. Some buffers change their size in training, as quantisation's observers do."""
    if live.shape != value.shape:
        live.data = live.new_empty(value.shape)
    # Writing through `data` keeps the tensor's version, so a pack does not take it for a change.
    with torch.no_grad():
        (live.data if live.layout == torch.strided else live).copy_(value)
