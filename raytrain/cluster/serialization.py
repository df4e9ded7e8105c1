"""Requests and results in a form that the broker passes on without opening."""

import io
import pickle
from typing import Any

import ray

_INLINE_BYTES = 64 * 2**10

# The pickled message, and its large parts.
SerializedMessage = tuple[bytes, list[ray.ObjectRef]]


def serialize(message: Any) -> SerializedMessage:
    """Checkpoints and weights go straight into the object store, and live as long as their sender."""
    content = io.BytesIO()
    pickler = _Pickler(content, pickle.HIGHEST_PROTOCOL)
    pickler.large_parts = []
    pickler.dump(message)
    return content.getvalue(), pickler.large_parts


def deserialize(message: SerializedMessage) -> Any:
    content, large_parts = message
    unpickler = _Unpickler(io.BytesIO(content))
    unpickler.large_parts = large_parts
    return unpickler.load()


class _Pickler(pickle.Pickler):
    large_parts: list[ray.ObjectRef]

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not bytes or len(value) <= _INLINE_BYTES:
            return None
        self.large_parts.append(ray.put(value))
        return len(self.large_parts) - 1


class _Unpickler(pickle.Unpickler):
    large_parts: list[ray.ObjectRef]

    def persistent_load(self, index: int) -> bytes:
        return ray.get(self.large_parts[index])
