"""Plain values to dataclasses and back, with errors that name the key."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import MISSING, Field, fields, is_dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from raytrain.config.trees import flatten, value_at
from raytrain.config.uris import uri_of
from raytrain.errors import InputError, require, suggest

# Makes the path that was written under a key absolute.
Anchor = Callable[[str, str], Path]

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}
_LISTED_KEYS = 20
_hints = cache(get_type_hints)


class UnknownKeys(InputError):
    """All of them at once, so that they can be mended together."""

    def __init__(self, lines: list[str]) -> None:
        more = [f"and {len(lines) - _LISTED_KEYS} more"] if len(lines) > _LISTED_KEYS else []
        super().__init__("; ".join(lines[:_LISTED_KEYS] + more))
        self.lines = lines


def build(cls: Any, values: Any, key: str = "", anchor: Anchor = lambda key, path: Path(path)) -> Any:
    """An instance of the dataclass `cls` from a mapping of its fields."""
    values = {} if values is None else values
    require(isinstance(values, Mapping), f"{key} must be a section of keys, got {values!r}")
    prefix = f"{key}." if key else ""
    known = {field.name: field for field in fields(cls) if field.init}
    unknown = [
        f"unknown key '{prefix}{name}': {_suggest_key(str(name), cls, prefix)}"
        for name in values
        if name not in known
    ]
    arguments = {}
    for name, field in known.items():
        kind = _hints(cls)[field.name]
        try:
            if name in values:
                value = _over_default(values[name], field, prefix + name)
                arguments[field.name] = _convert(kind, value, prefix + name, anchor)
            elif field.default is MISSING and field.default_factory is MISSING:
                require(is_dataclass(kind), f"the key '{prefix}{name}' is missing")
                arguments[field.name] = build(kind, {}, prefix + name, anchor)
            elif field.default is not MISSING and isinstance(field.default, Path):
                arguments[field.name] = anchor(prefix + name, str(field.default))
        except UnknownKeys as error:
            unknown += error.lines
        except InputError:
            # A misspelt key is the likely cause.
            if not unknown:
                raise
    if unknown:
        raise UnknownKeys(unknown)
    try:
        return cls(**arguments)
    except InputError:
        raise
    except (ValueError, AssertionError) as error:
        raise InputError(f"{key}: {error}") from error


def _over_default(value: Any, field: Field, key: str) -> Any:
    """Keys such as `betas.1` set elements of the default, where the config gives no list."""
    if not (isinstance(value, dict) and value and all(str(name).isdecimal() for name in value)):
        return value
    default = plain(field.default if field.default_factory is MISSING else field.default_factory())
    if not isinstance(default, list):
        return value
    return value_at({key: default} | flatten(value, f"{key}."), key)


def _suggest_key(name: str, cls: Any, prefix: str) -> str:
    """A key may be spelt right but stand in the wrong section, as `lr` for `optim.lr`."""
    keys = list(_keys(cls))
    below = [key for key in keys if key.endswith(f".{name}")]
    return suggest(below[0] if below else name, below[:1] or [key for key in keys if "." not in key], prefix)


def _keys(cls: Any) -> Iterator[str]:
    for name in (field.name for field in fields(cls) if field.init):
        yield name
        if is_dataclass(kind := _hints(cls)[name]):
            yield from (f"{name}.{inner}" for inner in _keys(kind))


def is_number(value: Any) -> bool:
    """True and False do not count."""
    return type(value) in (int, float)


def _convert(kind: Any, value: Any, key: str, anchor: Anchor) -> Any:
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if kind is Any:
        return value
    if is_dataclass(kind):
        return build(kind, value, key, anchor)
    if origin in (Union, UnionType):
        return _convert_union(kind, value, key, anchor)
    if origin is Literal:
        if any(value == option and type(value) is type(option) for option in arguments):
            return value
        raise InputError(f"{key} cannot be {value!r}: {suggest(str(value), map(_as_typed, arguments))}")
    if origin is dict and (value is None or isinstance(value, Mapping)):
        names, inner = arguments or (str, Any)
        return {
            _convert_name(names, name, key): _convert(inner, item, f"{key}.{name}", anchor)
            for name, item in (value or {}).items()
        }
    if origin in (list, tuple) and isinstance(value, list | tuple):
        if origin is list or not arguments or arguments[-1] is ...:
            arguments = (arguments[0] if arguments else Any,) * len(value)
        require(len(arguments) == len(value), f"{key} must have {len(arguments)} values, got {list(value)}")
        pairs = enumerate(zip(arguments, value, strict=True))
        return origin(_convert(inner, item, f"{key}.{index}", anchor) for index, (inner, item) in pairs)
    if kind in (int, float) and type(value) in (int, float):
        require(abs(value) <= sys.float_info.max, f"{key} must be finite, got {value}")
        if kind is float or value == int(value):
            return kind(value)
    elif kind in (bool, str) and isinstance(value, kind):
        return value
    elif kind is Path and isinstance(value, str | Path) and str(value):
        return anchor(key, str(value))
    elif isinstance(kind, type) and issubclass(kind, Enum):
        return kind[_convert(Literal[tuple(kind.__members__)], value, key, anchor)]
    # `data.cache=true` takes the key for a switch, which quotes would not mend.
    needs_quotes = (kind is str and type(value) is bool) or (kind in (str, Path) and is_number(value))
    hint = ": put it in quotes" if needs_quotes else ""
    raise InputError(f"{key} must be {_describe(kind)}, got {value!r}{hint}")


def _convert_union(kind: Any, value: Any, key: str, anchor: Anchor) -> Any:
    is_optional = NoneType in get_args(kind)
    if value is None and is_optional:
        return None
    errors = []
    for option in (option for option in get_args(kind) if option is not NoneType):
        try:
            return _convert(option, value, key, anchor)
        except InputError as error:
            errors.append(error)
    if is_optional and value in ("None", "none"):
        raise InputError(f"{key} cannot be {value!r}: to leave it unset, write null")
    if set(get_args(kind)) - {NoneType} == {int, float}:
        raise errors[-1]
    raise errors[0] if len(errors) == 1 else InputError(f"{key} must be {_describe(kind)}, got {value!r}")


def _convert_name(kind: Any, name: Any, key: str) -> Any:
    """A dict's key, which became text when it was part of a dotted one."""
    if kind is int:
        require(
            re.fullmatch(r"-?[0-9]+", str(name)), f"the keys of {key} must be whole numbers, got {name!r}"
        )
        return int(name)
    require(kind not in (float, bool), f"the keys of {key} can only be text or whole numbers")
    return name


def _as_typed(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _describe(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in get_args(kind) if option is not NoneType)
    if origin is Literal:
        return " or ".join(map(_as_typed, get_args(kind)))
    if origin in (list, tuple):
        return "a list"
    return "a section of keys" if origin is dict else _NAMES.get(kind, str(kind))


def listed_conditions(needs: Mapping[str, Any]) -> dict[str, list[Any]]:
    """An `only_if` may give a key one value, or several."""
    return {key: plain(value if isinstance(value, list | tuple) else [value]) for key, value in needs.items()}


def plain(value: Any) -> Any:
    """What `build` was given: dicts, lists, numbers and text only."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value) if field.init}
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    if hasattr(value, "tolist"):  # NumPy scalars and arrays, from a search space
        return value.tolist()
    return uri_of(value) or str(value) if isinstance(value, Path) else value


def taking(function: Any, *arguments: Any) -> Any:
    """`function` if it takes so many arguments, and else None. A user's class may use its name otherwise."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return None
    return function
