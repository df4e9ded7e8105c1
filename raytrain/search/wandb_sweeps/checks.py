"""Checks on the values of a sweep file. `where` names the value in a message."""

import sys
from collections.abc import Callable, Collection
from typing import Any

from raytrain.config.typed import is_number
from raytrain.errors import require, suggest

Warn = Callable[[str], None]


def section(value: Any, where: str, known: Collection[str]) -> dict[str, Any]:
    """Returns `value`, which must be a mapping with no unknown key."""
    require(isinstance(value, dict), f"{where} must be a section of keys, got {value!r:.60}")
    for name in value:
        require(name in known, f"{where} cannot have the key '{name}': {suggest(str(name), known)}")
    return value


def finite(value: Any, where: str) -> float:
    require(is_number(value) and abs(value) <= sys.float_info.max, f"{where} must be a number, got {value!r}")
    return value


def one_of(value: Any, where: str, known: Collection[str]) -> str:
    require(value is not None, f"`{where}` is missing: expected one of: {', '.join(known)}")
    is_known = isinstance(value, str) and value in known
    require(is_known, f"{where} cannot be {value!r}: {suggest(str(value), known)}")
    return value


def count(value: Any, where: str) -> int:
    finite(value, where)
    require(value >= 1 and value % 1 == 0, f"{where} must be a whole number above 0, got {value}")
    return int(value)
