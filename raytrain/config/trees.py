"""Nested dicts and their dotted keys."""

from collections.abc import Mapping
from typing import Any

Tree = dict[str, Any]


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Leaves by dotted key. A list is a leaf."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        # An empty dict among a family's keys is a value: without it, the family's default would return.
        if isinstance(value, Mapping) and (value or not f"{prefix}{name}".startswith("model.")):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nest(flat: Mapping[str, Any]) -> Tree:
    """The inverse of `flatten`. A later key wins over an earlier one that is its parent or its child."""
    tree: Tree = {}
    for key, value in flat.items():
        *parents, name = key.split(".")
        node = tree
        for parent in parents:
            if not isinstance(node.get(parent), dict):
                node[parent] = {}
            node = node[parent]
        # Later keys may go into an empty dict, which must not be the caller's.
        node[name] = dict(value) if isinstance(value, dict) else value
    return tree


def within(key: str, *sections: str) -> bool:
    """Whether `key` is one of `sections` or lies below one. The empty section holds every key."""
    return any(section in (key, "") or key.startswith(f"{section}.") for section in sections)


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The keys of two flat mappings whose values differ, with both values."""
    return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}
