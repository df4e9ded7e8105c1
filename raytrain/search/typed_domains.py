"""A space as it is typed with `--space KEY=DOMAIN`. The text is parsed, and never evaluated."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from ray import tune

from raytrain.errors import InputError, one_line, require, suggest

_LISTS = ("choice", "grid_search")
_RANGES = ("uniform", "loguniform", "randint", "lograndint", "randn")
_DOMAINS = (*_LISTS, *_RANGES, *(f"q{name}" for name in _RANGES))
_WORDS = {"true": True, "false": False, "null": None}


def parse_space(entries: Sequence[str]) -> dict[str, Any]:
    space: dict[str, Any] = {}
    for entry in entries:
        key, equals, text = map(str.strip, entry.partition("="))
        require(
            key and equals, f"--space needs KEY=DOMAIN, such as 'lr=loguniform(1e-4,1e-2)', got '{entry}'"
        )
        require(key not in space, f"--space has the key '{key}' twice")
        require(
            re.match(r"[\w.]+\s*\(", text),
            f"--space {entry}: expected a domain, such as loguniform(1e-4,1e-2) or choice([16,32])",
        )
        try:
            space[key] = _value(ast.parse(text, mode="eval").body, text)
        except (SyntaxError, ValueError, TypeError, AssertionError, RecursionError) as error:
            reason = error.msg if isinstance(error, SyntaxError) else one_line(error)
            raise InputError(f"--space {entry:.200}: {reason}") from None
    return space


def _value(node: ast.expr, text: str) -> Any:
    if isinstance(node, ast.List | ast.Tuple):
        return [_value(element, text) for element in node.elts]
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).removeprefix("tune.").lower()
        require(name in _DOMAINS, f"unknown domain '{name}': {suggest(name, _DOMAINS)}")
        arguments = [_value(argument, text) for argument in node.args]
        named = {keyword.arg or "": _value(keyword.value, text) for keyword in node.keywords}
        if name in _LISTS:
            is_listed = len(arguments) == 1 and isinstance(arguments[0], list)
            return getattr(tune, name)(*(arguments if is_listed or named else [arguments]), **named)
        for argument in [*arguments, *named.values()]:
            require(type(argument) in (int, float), f"{name} takes numbers, got {argument!r}")
        return getattr(tune, name)(*arguments, **named)
    try:
        return ast.literal_eval(node)
    except ValueError:
        # A shell has often taken the quotes from a word such as adam or bert-base.
        word = ast.get_source_segment(text, node) or ""
        require(
            re.fullmatch(r"[A-Za-z_][\w./-]*", word),
            f"{word} is neither a number nor a word: put text in quotes",
        )
        return _WORDS.get(word, word)
