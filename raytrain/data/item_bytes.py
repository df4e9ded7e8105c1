"""Serializing a dataset's item without pickle, as a JSON header followed by each array's raw bytes."""

import io
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.errors import InputError


def item_to_bytes(item: Any) -> bytes:
    buffers: list[bytes] = []
    header = json.dumps(_encode(item, buffers))
    return b"".join([header.encode(), b"\n", *buffers])


def item_from_bytes(content: bytes) -> Any:
    stream = io.BytesIO(content)
    return _decode(json.loads(stream.readline()), stream)


def _encode(value: Any, buffers: list[bytes]) -> Any:
    """The JSON header of `value`. The bytes of its arrays are appended to `buffers`.

    Subclasses are refused, since they would be read back as their base class.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return [kind.__name__, [_encode(inner, buffers) for inner in value]]
    if kind is dict:
        return ["dict", [_encode(pair, buffers) for pair in value.items()]]
    if kind is Tensor and value.layout == torch.strided:
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        buffers.append(_byte_view(dense).tobytes())
        return ["tensor", str(value.dtype).removeprefix("torch."), value.shape]
    if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and value.dtype.kind in "fiubcSU":
        array = np.asarray(value)
        buffers.append(array.tobytes())
        return ["scalar" if isinstance(value, np.generic) else "array", array.dtype.str, array.shape]
    raise InputError(
        "data.cache stores tensors, arrays, numbers and text, alone or in tuples, lists and dicts, "
        f"but an item holds {kind.__name__}"
    )


def _decode(header: Any, stream: io.BytesIO) -> Any:
    if not isinstance(header, list):
        return header
    kind, *details = header
    if kind in ("list", "tuple", "dict"):
        parts = [_decode(inner, stream) for inner in details[0]]
        return {"list": list, "tuple": tuple, "dict": dict}[kind](parts)
    dtype, shape = details
    if kind == "tensor":
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        stream.readinto(_byte_view(tensor).data)
        return tensor
    array = np.empty(shape, dtype)
    array[...] = np.frombuffer(stream.read(array.nbytes), array.dtype).reshape(shape)
    return array[()] if kind == "scalar" else array


def _byte_view(tensor: Tensor) -> np.ndarray:
    """A byte view of a contiguous tensor, which also works for dtypes that NumPy lacks."""
    return tensor.view(-1).view(torch.uint8).numpy()
