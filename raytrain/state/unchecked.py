"""Builds the state from its JSON without checking each value, which takes most of a large sweep's reading."""

from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints


def build_unchecked(cls: Any, values: dict[str, Any]) -> Any:
    """Like `build`, but it uses up `values`, and a tuple stays a list."""
    for name, convert in _converters(cls):
        if values.get(name):
            values[name] = convert(values[name])
    return cls(**values)


@cache
def _converters(cls: Any) -> list[tuple[str, Callable[[Any], Any]]]:
    return [(name, found) for name, kind in get_type_hints(cls).items() if (found := _converter(kind))]


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """None for a type that holds no dataclass, since JSON has it as it is."""
    if is_dataclass(kind):
        return lambda values: build_unchecked(kind, values)
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part is not NoneType]
    if not (origin in (list, dict, Union, UnionType) and (inner := _converter(parts[-1]))):
        return None
    if origin is list:
        return lambda values: list(map(inner, values))
    return (lambda values: {key: inner(each) for key, each in values.items()}) if origin is dict else inner
