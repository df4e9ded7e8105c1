"""Noticing that the arrays of loaded data were changed in place, or replaced."""

from collections.abc import Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

_DEPTH, _MOST_ARRAYS, _MOST_ENTRIES, _SAMPLED_VALUES = 6, 1000, 256, 4096


class ArrayWatch:
    """Watches the arrays that `data` holds now. What a dataset caches later does not count."""

    def __init__(self, data: Any) -> None:
        self._seen = [
            (*place, _mark(place[2])) for place in islice(_arrays(data, _DEPTH, set()), _MOST_ARRAYS)
        ]

    def has_changed(self) -> bool:
        try:
            return any(
                holder[key] is not array or _mark(array) != mark for holder, key, array, mark in self._seen
            )
        except LookupError:
            return True


def _arrays(value: Any, depth: int, visited: set[int]) -> Iterator[tuple[Any, Any, Any]]:
    """Each array, with the dict or the list that holds it and its key there."""
    holder = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", None)
    if not depth or not isinstance(holder, dict | list | tuple) or callable(value) or id(holder) in visited:
        return
    visited.add(id(holder))
    for key, part in islice(holder.items() if isinstance(holder, dict) else enumerate(holder), _MOST_ENTRIES):
        # A sample of a file that is mapped into memory would be read from the disk.
        if isinstance(part, Tensor) or type(part) is np.ndarray:
            yield holder, key, part
        elif not isinstance(part, ModuleType | np.ndarray):
            yield from _arrays(part, depth - 1, visited)


def _mark(array: Tensor | np.ndarray) -> object:
    if isinstance(array, Tensor):
        # torch counts every operation in place, also through a view.
        return None if array.is_inference() else array._version
    return array.flat[:: max(array.size // _SAMPLED_VALUES, 1)].tobytes()
