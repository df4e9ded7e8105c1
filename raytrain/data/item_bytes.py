"""A dataset's item as bytes and back, without pickling: a line of JSON, then each array's raw values."""

import io
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.errors import InputError


def item_to_bytes(item: Any) -> bytes:
    contents: list[bytes] = []
    outline = json.dumps(_outline(item, contents))
    return b"".join([outline.encode(), b"\n", *contents])


def item_from_bytes(content: bytes) -> Any:
    stream = io.BytesIO(content)
    return _filled(json.loads(stream.readline()), stream)


def _outline(value: Any, contents: list[bytes]) -> Any:
    """Exact types only: a subclass would come back as its base."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple):
        return [kind.__name__, [_outline(inner, contents) for inner in value]]
    if kind is dict:
        return ["dict", [_outline(pair, contents) for pair in value.items()]]
    if kind is Tensor and value.layout == torch.strided:
        dense = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        contents.append(_raw(dense).tobytes())
        return ["tensor", str(value.dtype).removeprefix("torch."), value.shape]
    if (kind in (np.ndarray, np.memmap) or isinstance(value, np.generic)) and value.dtype.kind in "fiubcSU":
        array = np.asarray(value)
        contents.append(array.tobytes())
        return ["scalar" if isinstance(value, np.generic) else "array", array.dtype.str, array.shape]
    raise InputError(
        "data.cache stores tensors, arrays, numbers and text, alone or in tuples, lists and dicts, "
        f"but an item holds {kind.__name__}"
    )


def _filled(outline: Any, stream: io.BytesIO) -> Any:
    if not isinstance(outline, list):
        return outline
    kind, *facts = outline
    if kind in ("list", "tuple", "dict"):
        parts = [_filled(inner, stream) for inner in facts[0]]
        return {"list": list, "tuple": tuple, "dict": dict}[kind](parts)
    dtype, shape = facts
    if kind == "tensor":
        tensor = torch.empty(shape, dtype=getattr(torch, dtype))
        stream.readinto(_raw(tensor).data)
        return tensor
    array = np.empty(shape, dtype)
    array[...] = np.frombuffer(stream.read(array.nbytes), array.dtype).reshape(shape)
    return array[()] if kind == "scalar" else array


def _raw(tensor: Tensor) -> np.ndarray:
    """The memory of a contiguous tensor, also of a type that NumPy lacks."""
    return tensor.view(-1).view(torch.uint8).numpy()
