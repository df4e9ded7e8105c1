"""Finding out which config keys a function depends on."""

import copy
import gc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

Result = TypeVar("Result")

# Each of these attributes gives access to every field at once.
_READS_ALL_FIELDS = ("__dict__", "__reduce_ex__", "__getstate__")


def call_watched(function: Callable[[Any], Result], config: Any) -> tuple[Result, set[str]]:
    """Returns `function(config)`, and the dotted keys and whole sections that the result may depend on.

    A section that the result keeps counts as read, since it could be read later. "" is the whole config.
    """
    read: set[str] = set()
    watched = copy.deepcopy(config)
    references = _watch_all(watched, read)
    try:
        result = function(watched)
    finally:
        del watched
        if any(reference() for reference in references.values()):
            gc.collect()
        for key, reference in references.items():
            if (section := reference()) is not None:
                read.add(key)
                object.__setattr__(section, "__class__", type(section).__base__)
    return result, read


def _watch_all(config: Any, read: set[str]) -> dict[str, weakref.ref]:
    sections = dict(_sections(config, ""))
    for key, section in sections.items():
        leaves = {field.name for field in fields(section) if _join(key, field.name) not in sections}
        object.__setattr__(section, "__class__", _watching_class(type(section), key, leaves, read))
    read.clear()
    return {key: weakref.ref(section) for key, section in sections.items()}


def _sections(section: Any, key: str) -> Iterator[tuple[str, Any]]:
    yield key, section
    for field in fields(section):
        value = getattr(section, field.name)
        # A slotted dataclass cannot be watched, and one with derived attributes hides what they came from.
        is_plain = is_dataclass(value) and set(getattr(value, "__dict__", [None])) == {
            inner.name for inner in fields(value) if inner.init
        }
        if is_plain:
            yield from _sections(value, _join(key, field.name))


def _watching_class(cls: type, key: str, leaves: set[str], read: set[str]) -> type:
    def __getattribute__(self: Any, name: str) -> Any:
        if name in leaves:
            read.add(_join(key, name))
        elif name == "__class__":
            return cls
        elif name in _READS_ALL_FIELDS:
            read.add(key)
        return object.__getattribute__(self, name)

    return type(cls.__name__, (cls,), {"__getattribute__": __getattribute__, "__slots__": ()})


def _join(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name
