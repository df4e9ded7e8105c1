"""Orders and outcomes in a form that the mailbox passes on without opening."""

import pickle
from typing import Any

import ray

_INLINE_BYTES = 64 * 2**10

# A reference stands in a list, since Ray would fetch a bare one for the mailbox.
Parcel = bytes | list[ray.ObjectRef]


def pack(message: Any) -> Parcel:
    """A large message goes through the object store, and lives as long as its sender."""
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return content if len(content) <= _INLINE_BYTES else [ray.put(content)]


def unpack(parcel: Parcel) -> Any:
    return pickle.loads(parcel if isinstance(parcel, bytes) else ray.get(parcel[0]))
