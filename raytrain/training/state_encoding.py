"""The state of an optimizer or a stream as JSON values and named tensors, so that nothing is pickled."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.errors import InputError
from raytrain.model.tensor_files import Tensors

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def encode(value: Any, name: str, tensors: Tensors) -> Any:
    """The value as JSON values. Its tensors are added to `tensors`, under names that start with `name`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"array": [encode(value.tobytes(), name, tensors), value.dtype.str, shape]}
    if isinstance(value, bytes):
        tensors[name] = torch.from_numpy(np.frombuffer(value, np.uint8).copy())
        return {"bytes": name}
    if isinstance(value, Mapping):
        pairs = value.items()
        return {
            "dict": [
                [encode(k, f"{name}/key {k}", tensors), encode(v, f"{name}/{k}", tensors)] for k, v in pairs
            ]
        }
    if isinstance(value, deque):
        return {"deque": [encode(list(value), name, tensors), value.maxlen]}
    for kind, cls in _COLLECTIONS.items():
        if isinstance(value, cls):
            return {kind: [encode(part, f"{name}/{index}", tensors) for index, part in enumerate(value)]}
    raise InputError(
        f"a checkpoint cannot hold {name}, a {type(value).__name__}: "
        "a state may have tensors, arrays, numbers and text, in lists, tuples and dicts"
    )


def decode(encoded: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The reverse of `encode`. The value gets copies of the tensors."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind == "tensor":
        return tensors[content].clone()
    if kind == "bytes":
        return tensors[content].numpy().tobytes()
    if kind == "array":
        array = np.frombuffer(decode(content[0], tensors), content[1]).copy()
        return array[0] if content[2] is None else array.reshape(content[2])
    if kind == "dict":
        return {decode(key, tensors): decode(part, tensors) for key, part in content}
    if kind == "deque":
        return deque(decode(content[0], tensors), content[1])
    return _COLLECTIONS[kind](decode(part, tensors) for part in content)
