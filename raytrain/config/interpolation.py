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
_TOO_MUCH = f"${{...}} repeats more than the limit of {MAX_REPEATED_VALUES:,} values "
_TOO_MUCH += f"or {MAX_REPEATED_CHARACTERS:,} characters"
_CYCLE = "${...} makes a section or a list contain itself, or leads through too many references"
# One with no other inside it: its leading dots, and its key.
_REFERENCE = re.compile(r"\$\{(?:oc\.select:)?\s*(\.*)([^\s${}:,]*)[^${}]*\}")
Route = tuple[str, ...]


def _refuse_growth(tree: Tree) -> None:
    """Counts what the references repeat before any is resolved, as resolving can take for ever."""
    size: dict[Route, Counter[str]] = {}
    repeated, limit = Counter[str](), Counter(values=MAX_REPEATED_VALUES, characters=MAX_REPEATED_CHARACTERS)

    def measure(route: Route, value: Any) -> Counter[str]:
        def count(reference: re.Match) -> str:
            target, found = _look_up(tree, route, reference)
            for total in (repeated, size[route]) if target else ():
                total.update(measure(target, found))
            require(repeated <= limit, f"{'.'.join(route)}: {_TOO_MUCH}")
            # It may be part of the key of a reference around it.
            return str(found) if isinstance(found, str | int) and "${" not in str(found) else ""

        if route not in size:
            text = re.sub(r"\\\\|\\\$\{", "", value) if isinstance(value, str) else ""
            size[route] = Counter(values=1, characters=len(text))
            for name, part in _parts(value).items():
                size[route].update(measure((*route, name), part))
            while _REFERENCE.search(text):
                text = _REFERENCE.sub(count, text)
        return size[route].copy()

    measure((), tree)


def _parts(value: Any) -> Mapping[str, Any]:
    parts = enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
    return {str(name): part for name, part in parts}


def _look_up(tree: Tree, at: Route, reference: re.Match) -> tuple[Route, Any]:
    """Where a reference leads, also through others, and what lies there. Empty if it leads nowhere."""
    route: Route = ()
    value: Any = tree
    for name in (
        *(at[: -len(reference[1])] if reference[1] else ()),
        *re.findall(r"[^.\[\]]+", reference[2]),
    ):
        try:
            route, value = (*route, name), value[int(name) if isinstance(value, list) else name]
        except (LookupError, TypeError, ValueError):
            return (), None
        if route != at and isinstance(value, str) and (onward := _REFERENCE.fullmatch(value)):
            route, value = _look_up(tree, route, onward)
    return route, value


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
