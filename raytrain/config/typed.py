"""Converting plain values to dataclasses and back, with errors that name the key."""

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
from raytrain.redaction import concealed

# An anchor takes a key and the path that was written under it, and returns the absolute path.
Anchor = Callable[[str, str], Path]

# A field with this metadata is stored only if it has a value.
IF_SET = {"stored": "if set"}

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}
_MAX_LISTED_KEYS = 20
_hints = cache(get_type_hints)


class UnknownKeys(InputError):
    """Lists all unknown keys in one error, so that the user can correct them together."""

    def __init__(self, lines: list[str]) -> None:
        more = [f"and {len(lines) - _MAX_LISTED_KEYS} more"] if len(lines) > _MAX_LISTED_KEYS else []
        super().__init__("; ".join(lines[:_MAX_LISTED_KEYS] + more))
        self.lines = lines


def build(cls: Any, values: Any, key: str = "", anchor: Anchor = lambda key, path: Path(path)) -> Any:
    """An instance of the dataclass `cls` from a mapping of its fields.

    This reads every value of `sweep.json`, so messages are formatted only once a check has failed.
    """
    values = {} if values is None else values
    if not isinstance(values, Mapping):
        raise InputError(f"{key} must be a section of keys, got {values!r}")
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
                value = _apply_to_default_list(values[name], field, prefix + name)
                arguments[field.name] = _convert(kind, value, prefix + name, anchor)
            elif field.default is MISSING and field.default_factory is MISSING:
                require(is_dataclass(kind), f"the key '{prefix}{name}' is missing")
                arguments[field.name] = build(kind, {}, prefix + name, anchor)
            elif field.default is not MISSING and isinstance(field.default, Path):
                arguments[field.name] = anchor(prefix + name, str(field.default))
        except UnknownKeys as error:
            unknown += error.lines
        except InputError:
            # Unknown keys are reported first, since a misspelt key often causes the other error.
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


def _apply_to_default_list(value: Any, field: Field, key: str) -> Any:
    """Applies keys such as `betas.1` to the field's default list, if the config gives no list."""
    if not (isinstance(value, dict) and value and all(str(name).isdecimal() for name in value)):
        return value
    default = plain(field.default if field.default_factory is MISSING else field.default_factory())
    if not isinstance(default, list):
        return value
    return value_at({key: default} | flatten(value, f"{key}."), key)


def _suggest_key(name: str, cls: Any, prefix: str) -> str:
    """A key may be spelt right but stand in the wrong section, as `lr` for `optim.lr`."""
    keys = list(_dotted_keys(cls))
    below = [key for key in keys if key.endswith(f".{name}")]
    return suggest(below[0] if below else name, below[:1] or [key for key in keys if "." not in key], prefix)


def _dotted_keys(cls: Any) -> Iterator[str]:
    for name in (field.name for field in fields(cls) if field.init):
        yield name
        if is_dataclass(kind := _hints(cls)[name]):
            yield from (f"{name}.{inner}" for inner in _dotted_keys(kind))


def is_number(value: Any) -> bool:
    """Whether `value` is an int or a float. A bool is not a number here."""
    return type(value) in (int, float)


def _convert(kind: Any, value: Any, key: str, anchor: Anchor) -> Any:
    if kind is Any or (kind in (bool, str) and isinstance(value, kind)):
        return value
    if kind in (int, float) and is_number(value):
        return _convert_number(kind, value, key)
    if kind is Path and isinstance(value, str | Path) and str(value):
        return anchor(key, str(value))
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return _convert_union(kind, value, key, anchor)
    if origin is Literal:
        if any(value == option and type(value) is type(option) for option in arguments):
            return value
        raise InputError(f"{key} cannot be {value!r}: {suggest(str(value), map(_yaml_spelling, arguments))}")
    if origin is dict and (value is None or isinstance(value, Mapping)):
        names, inner = arguments or (str, Any)
        return {
            _convert_dict_key(names, name, key): _convert(inner, item, f"{key}.{name}", anchor)
            for name, item in (value or {}).items()
        }
    if origin in (list, tuple) and isinstance(value, list | tuple):
        if origin is list or not arguments or arguments[-1] is ...:
            arguments = (arguments[0] if arguments else Any,) * len(value)
        if len(arguments) != len(value):
            raise InputError(f"{key} must have {len(arguments)} values, got {list(value)}")
        pairs = enumerate(zip(arguments, value, strict=True))
        return origin(_convert(inner, item, f"{key}.{index}", anchor) for index, (inner, item) in pairs)
    if is_dataclass(kind):
        return build(kind, value, key, anchor)
    if isinstance(kind, type) and issubclass(kind, Enum):
        return kind[_convert(Literal[tuple(kind.__members__)], value, key, anchor)]
    # A bool given for a path gets no hint, since whoever writes `data.cache=true` does not mean a name.
    needs_quotes = (kind is str and type(value) is bool) or (kind in (str, Path) and is_number(value))
    hint = ": put it in quotes" if needs_quotes else ""
    raise InputError(f"{key} must be {_describe(kind)}, got {value!r}{hint}")


def _convert_number(kind: type, value: float, key: str) -> float:
    if not abs(value) <= sys.float_info.max:
        raise InputError(f"{key} must be finite, got {value}")
    if kind is int and value != int(value):
        raise InputError(f"{key} must be a whole number, got {value}")
    return kind(value)


def _convert_union(kind: Any, value: Any, key: str, anchor: Anchor) -> Any:
    options = get_args(kind)
    if value is None and NoneType in options:
        return None
    errors = []
    for option in options:
        try:
            if option is not NoneType:
                return _convert(option, value, key, anchor)
        except InputError as error:
            errors.append(error)
    if NoneType in options and value in ("None", "none"):
        raise InputError(f"{key} cannot be {value!r}: to leave it unset, write null")
    if set(options) - {NoneType} == {int, float}:
        raise errors[-1]
    raise errors[0] if len(errors) == 1 else InputError(f"{key} must be {_describe(kind)}, got {value!r}")


def _convert_dict_key(kind: Any, name: Any, key: str) -> Any:
    """Restores the type of a dict's key, which became text when it was part of a dotted key."""
    if kind is int:
        require(
            re.fullmatch(r"-?[0-9]+", str(name)), f"the keys of {key} must be whole numbers, got {name!r}"
        )
        return int(name)
    if kind in (float, bool):
        raise InputError(f"the keys of {key} can only be text or whole numbers")
    return name


def _yaml_spelling(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _describe(kind: Any) -> str:
    origin = get_origin(kind) or kind
    if origin in (Union, UnionType):
        return " or ".join(_describe(option) for option in get_args(kind) if option is not NoneType)
    if origin is Literal:
        return " or ".join(map(_yaml_spelling, get_args(kind)))
    if origin in (list, tuple):
        return "a list"
    return "a section of keys" if origin is dict else _TYPE_NAMES.get(kind, str(kind))


def listed_conditions(needs: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The conditions of an `only_if`, with a list for each key, since a user may give one value alone."""
    return {key: plain(value if isinstance(value, list | tuple) else [value]) for key, value in needs.items()}


def plain(value: Any) -> Any:
    """The inverse of `build`: the same value as dicts, lists, numbers and text.

    A config's secrets become references, so that it can be stored. `RawConfig` resolves them again.
    """
    return concealed(_plain(value)) if is_dataclass(value) else _plain(value)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        stored = (f for f in fields(value) if f.init and (f.metadata != IF_SET or getattr(value, f.name)))
        return {field.name: _plain(getattr(value, field.name)) for field in stored}
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    # A search space may draw NumPy scalars and arrays.
    if hasattr(value, "tolist"):
        return value.tolist()
    return uri_of(value) or str(value) if isinstance(value, Path) else value


def taking(function: Any, *arguments: Any) -> Any:
    """`function` if it accepts these arguments, or None, since a user's method may share a hook's name."""
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return None
    return function
