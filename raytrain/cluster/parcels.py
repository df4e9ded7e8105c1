"""Orders and outcomes in a form that the mailbox passes on without opening."""

import io
import pickle
from typing import Any

import ray

_INLINE_BYTES = 64 * 2**10

# The pickled message, and its large parts.
Parcel = tuple[bytes, list[ray.ObjectRef]]


def pack(message: Any) -> Parcel:
    """Checkpoints and weights go straight into the object store, and live as long as their sender."""
    content = io.BytesIO()
    packer = _Packer(content, pickle.HIGHEST_PROTOCOL)
    packer.large_parts = []
    packer.dump(message)
    return content.getvalue(), packer.large_parts


def unpack(parcel: Parcel) -> Any:
    content, large_parts = parcel
    unpacker = _Unpacker(io.BytesIO(content))
    unpacker.large_parts = large_parts
    return unpacker.load()


class _Packer(pickle.Pickler):
    large_parts: list[ray.ObjectRef]

    def persistent_id(self, value: Any) -> int | None:
        if type(value) is not bytes or len(value) <= _INLINE_BYTES:
            return None
        self.large_parts.append(ray.put(value))
        return len(self.large_parts) - 1


class _Unpacker(pickle.Unpickler):
    large_parts: list[ray.ObjectRef]

    def persistent_load(self, index: int) -> bytes:
        return ray.get(self.large_parts[index])
