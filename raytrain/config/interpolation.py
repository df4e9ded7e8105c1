"""Resolving `${...}` with OmegaConf, within limits."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from raytrain.config.trees import Tree, flatten, nest, within
from raytrain.errors import InputError, require, suggest

MAX_REPEATED_VALUES = 100_000
MAX_REPEATED_CHARACTERS = 1_000_000
_CYCLE = "${...} makes a section or a list contain itself"
# Up to a reference inside it, if there is one: `${sizes.${name}}` counts as all of `sizes`.
_REFERENCE = re.compile(r"(?<!\\)\$\{(?:oc\.select:)?\s*(\.*)([^\s${}:,]*)")


def _refuse_growth(tree: Tree) -> None:
    """Counts what the references repeat before any is resolved, as resolving can take for ever."""
    sizes: dict[tuple[str, ...], Counter[str]] = {}
    repeated: Counter[str] = Counter()

    def size(route: tuple[str, ...], value: Any) -> Counter[str]:
        if route not in sizes:
            sizes[route] = total = Counter(values=1, characters=len(value) if isinstance(value, str) else 0)
            for name, part in _parts(value).items():
                total.update(size((*route, name), part))
            for dots, key in _REFERENCE.findall(value) if isinstance(value, str) else []:
                start = route[: -len(dots)] if dots else ()
                if target := _look_up(tree, (*start, *re.findall(r"[^.\[\]]+", key))):
                    repeated.update(found := size(*target).copy())
                    total.update(found)
                    require(
                        repeated <= Counter(values=MAX_REPEATED_VALUES, characters=MAX_REPEATED_CHARACTERS),
                        f"${{...}} repeats more than the limit of {MAX_REPEATED_VALUES:,} values "
                        f"or {MAX_REPEATED_CHARACTERS:,} characters",
                    )
        return sizes[route]

    size((), tree)


def _parts(value: Any) -> Mapping[str, Any]:
    if isinstance(value, list):
        return {str(index): part for index, part in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _look_up(value: Any, route: tuple[str, ...]) -> tuple[tuple[str, ...], Any] | None:
    """The value on a route, or the reference that the route leads through."""
    for depth, name in enumerate(route):
        if name not in (parts := _parts(value)):
            return (route[:depth], value) if isinstance(value, str) else None
        value = parts[name]
    return (route, value) if route else None


def interpolated(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`values` by dotted key, resolved. A reference to a key that they lack stands for its default."""
    known = {**defaults, **values}
    try:
        _refuse_growth(nest(known))
        resolved: Any = OmegaConf.to_container(OmegaConf.create(nest(known)), resolve=True)
    except OmegaConfBaseException as error:
        # OmegaConf 2.3 wraps it.
        problem = _CYCLE if "RecursionError" in str(error) else str(error).splitlines()[0]
        if missing := re.fullmatch(r"Interpolation key '(.*)' not found", problem):
            problem += f": {suggest(missing[1], known)}"
        raise InputError(f"{error.full_key}: {problem}" if error.full_key else problem) from error
    except RecursionError as error:
        raise InputError(_CYCLE) from error
    return {key: value for key, value in flatten(resolved).items() if within(key, *values)}
