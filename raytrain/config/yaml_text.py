"""YAML as people type and save it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from raytrain.errors import InputError, one_line, require

MAX_FILE_BYTES = 1_000_000
MAX_EXPANDED_NODES = 100_000
MAX_DEPTH = 50
# Text pasted from a web page has these in its indentation or after a key, where YAML takes them for letters.
_ODD_SPACE = re.compile(r"^ *(-|[\w.]+: *)?[\u00a0\u2000-\u200b\u202f\u3000]", re.MULTILINE)

_TAG = "tag:yaml.org,2002:"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads numbers as people mean them, keeps dates as text, and refuses duplicate keys and alias bombs."""

    def construct_document(self, node: yaml.Node) -> Any:
        _expanded(node, {})
        return super().construct_document(node)


def _expanded(node: yaml.Node, known: dict[yaml.Node, tuple[int, int]]) -> tuple[int, int]:
    """How many nodes and levels there are once aliases are expanded."""
    if isinstance(node, yaml.ScalarNode):
        return 1, 0
    if node not in known:
        known[node], children, seen = (0, 0), node.value, set()
        if isinstance(node, yaml.MappingNode):
            children = [child for pair in node.value for child in pair]
            for number, (key, _) in enumerate(node.value):
                if key.tag == f"{_TAG}merge":
                    # Of several equal merge keys, PyYAML would silently keep the last.
                    key.value = f"<<{number}"
                elif key.tag == f"{_TAG}str":
                    _require_at(key, key.value not in seen, f"found duplicate key {key.value}")
                    seen.add(key.value)
        parts = [_expanded(child, known) for child in children]
        known[node] = 1 + sum(size for size, _ in parts), 1 + max((depth for _, depth in parts), default=0)
    size, depth = known[node]
    _require_at(node, size > 0, "recursive aliases are not supported")
    _require_at(node, size <= MAX_EXPANDED_NODES, f"over the limit of {MAX_EXPANDED_NODES:,} nodes")
    _require_at(node, depth <= MAX_DEPTH, f"nested deeper than the limit of {MAX_DEPTH} levels")
    return size, depth


def _require_at(node: yaml.Node, condition: bool, problem: str) -> None:
    if not condition:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _integer(loader: Any, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 010 as 8 and 1:30 as 90, which nobody means."""
    text = node.value.replace("_", "")
    if ":" in text:
        return node.value
    return int(text) if text.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


def _real(loader: Any, node: yaml.ScalarNode) -> float | str:
    return node.value if ":" in node.value else loader.construct_yaml_float(node)


_Loader.add_constructor(f"{_TAG}int", _integer)
_Loader.add_constructor(f"{_TAG}float", _real)
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)
# How OmegaConf writes a path.
_Loader.add_multi_constructor(
    f"{_TAG}python/object/apply:pathlib.", lambda loader, name, node: Path(*loader.construct_sequence(node))
)
# Numbers that YAML 1.1 would leave as text: 08, 1e-4, 1.5e3, -.5 and .5e3.
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?0[0-9]+$"), list("-+0"))
_REAL = r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+|\.[0-9]+([eE][-+]?[0-9]+)?)$"
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(_REAL), list("-+.0123456789"))


def read_yaml(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"no such file: {path}")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path}: over the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        return parse_document(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def parse_document(content: bytes, source: str) -> dict[str, Any]:
    try:
        text = Reader(content).prefix(len(content)).removeprefix("\ufeff").removesuffix("\0")
    except ReaderError as error:
        require(error.encoding != "unicode", f"{source}: found the control character {error.character:#x}")
        line = content.count(b"\n", 0, error.position) + 1
        raise InputError(f"{source}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    if pasted := _ODD_SPACE.search(text):
        line = text.count("\n", 0, pasted.end()) + 1
        raise InputError(f"{source}, line {line}: found a no-break or wide space; YAML needs a plain one")
    document = _parse(text, source)
    found = "nothing" if document is None else f"{document!r:.60}"
    require(isinstance(document, dict), f"{source}: expected `key: value` lines, found {found}")
    return document


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """Values by dotted key, from KEY=VALUE arguments."""
    values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        require(key and equals, f"expected KEY=VALUE, got '{override}'")
        require(key not in values, f"the key '{key}' is given twice")
        # In a shell argument, # and ": " are part of a name rather than YAML.
        is_text = ("#" in text or ": " in text) and not text.startswith(("[", "{", "'", '"'))
        values[key] = text if is_text else _parse(text, override)
    return values


def _parse(text: str, source: str) -> Any:
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            require(depth <= MAX_DEPTH, f"{source}: nested deeper than the limit of {MAX_DEPTH} levels")
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = error.problem or "not YAML"
        if problem.startswith("but "):
            problem = f"{error.context}, {problem}"
        found = "".join(text.splitlines()[line : line + 1])
        if "\t" in found:
            problem += " (YAML is indented with spaces, not tabs)"
        elif "alias" in f"{error.context} {problem}":
            problem += " (put text that starts with * in quotes)"
        elif found.startswith("```"):
            problem += " (remove Markdown's ``` lines)"
        raise InputError(f"{source}, line {line + 1}: {problem}") from error
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: {one_line(error)}") from error
