"""Resolving `${...}` with OmegaConf, within limits."""

import re
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from raytrain.config.trees import flatten, nest, within
from raytrain.errors import InputError, suggest

MAX_REPEATED_VALUES = 100_000
MAX_REPEATED_CHARACTERS = 1_000_000


class _Repeats(dict[int, Any]):
    """OmegaConf's cache of resolved nodes. Each repeat of a value is read from it, and so can be counted."""

    _values = _characters = 0

    def __getitem__(self, identity: int) -> Any:
        node = super().__getitem__(identity)
        value = node._value()
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if self._values > MAX_REPEATED_VALUES or self._characters > MAX_REPEATED_CHARACTERS:
            raise InterpolationResolutionError(
                f"${{...}} repeats more than the limit of {MAX_REPEATED_VALUES:,} values "
                f"or {MAX_REPEATED_CHARACTERS:,} characters"
            )
        return node

    def get(self, identity: int, default: Any = None) -> Any:
        return default if super().get(identity) is None else self[identity]


def interpolated(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`values` by dotted key, resolved. A reference to a key that they lack stands for its default."""
    known = {**defaults, **values}
    try:
        filled = OmegaConf.create(nest(known))
        # What `OmegaConf.to_container` calls, without passing on a cache.
        resolved: Any = filled._to_content(
            filled, resolve=True, throw_on_missing=False, resolved_node_cache=_Repeats()
        )
    except OmegaConfBaseException as error:
        problem = str(error).splitlines()[0]
        if missing := re.fullmatch(r"Interpolation key '(.*)' not found", problem):
            problem += f": {suggest(missing[1], known)}"
        raise InputError(f"{error.full_key}: {problem}" if error.full_key else problem) from error
    except RecursionError as error:
        raise InputError("${...} makes a section or a list contain itself") from error
    return {key: value for key, value in flatten(resolved).items() if within(key, *values)}
