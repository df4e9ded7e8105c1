"""Nested dicts and their dotted keys."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from raytrain.errors import require

Tree = dict[str, Any]

_FAMILY_KEYS = ("model.", "proxy_of.model.")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The tree's leaves by dotted key. A list is a leaf."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        # An empty dict among a family's keys is a value: without it, the family's default would return.
        if isinstance(value, Mapping) and (value or not f"{prefix}{name}".startswith(_FAMILY_KEYS)):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    """The inverse of `flatten`. A later key wins over an earlier one that is its parent or its child.

    A number in a key is an index, if an earlier key has put a list there.
    """
    tree: Tree = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node: Any = tree
        for parent, child in zip(parents, [*parents, name][1:], strict=True):
            place: Any = element_index(node, parent, key) if isinstance(node, list) else parent
            inner = node[place] if isinstance(node, list) else node.get(place)
            is_kept = isinstance(inner, dict) or (isinstance(inner, list) and child.isdecimal())
            # A list and its elements are copied before they are changed, since they belong to the caller.
            is_shared = isinstance(inner, list) or isinstance(node, list)
            node[place] = (deepcopy(inner) if is_shared else inner) if is_kept else {}
            node = node[place]
        # A dict is copied, since later keys may be added to it.
        place = element_index(node, name, key) if isinstance(node, list) else name
        node[place] = dict(value) if isinstance(value, dict) else value
    return tree


def element_index(elements: Sequence[Any], name: str, key: str) -> int:
    count = len(elements)
    require(name.isdecimal() and int(name) < count, f"{key}: that list has {count} elements, counted from 0")
    return int(name)


def value_at(flat: Mapping[str, Any], key: str) -> Any:
    """The leaf, section or list element at `key`, or None if there is none."""
    node: Any = nest({name: v for name, v in flat.items() if within(name, key) or within(key, name)})
    for name in key.split("."):
        if isinstance(node, list):
            node = {str(index): element for index, element in enumerate(node)}
        node = node.get(name) if isinstance(node, dict) else None
    return node


def within(key: str, *sections: str) -> bool:
    """Whether `key` is one of `sections` or lies below one. The empty section holds every key."""
    return any(section in (key, "") or key.startswith(f"{section}.") for section in sections)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys of two flat mappings whose values differ, with both values."""
    return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}
