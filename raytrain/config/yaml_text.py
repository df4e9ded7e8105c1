"""Reading YAML files and `KEY=VALUE` overrides, as people type and save them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from yaml.reader import Reader, ReaderError

from raytrain.errors import InputError, one_line, require

# A larger file is most likely data or a checkpoint that was given in place of a config.
MAX_FILE_BYTES = 1_000_000
# libyaml's composer is recursive, and deep nesting would crash the process.
MAX_DEPTH = 50
# Text from a web page may have no-break spaces as indentation or after a key, which YAML reads as letters.
_UNICODE_SPACE = re.compile(r"^ *(-|[\w.]+: *)?[\u00a0\u2000-\u200b\u202f\u3000]", re.MULTILINE)

_TAG = "tag:yaml.org,2002:"


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads numbers as people mean them, keeps dates as text, and refuses duplicate keys."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        # PyYAML refuses a recursive alias only when it constructs depth first.
        self.deep_construct = True
        # Merging adds keys to a mapping, so each mapping is checked once, before its merge.
        self._checked: set[yaml.MappingNode] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if node not in self._checked:
            self._checked.add(node)
            _check_keys(node)
        super().flatten_mapping(node)


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for number, (key, _) in enumerate(node.value):
        if key.tag == f"{_TAG}merge":
            # Merge keys get distinct names, since PyYAML would silently keep only the last.
            key.value = f"<<{number}"
        elif key.tag == f"{_TAG}str":
            if key.value in seen:
                problem = f"found duplicate key {key.value}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)


def _construct_int(loader: Any, node: yaml.ScalarNode) -> int | str:
    """Reads 010 as 10 and 1:30 as text, where YAML 1.1 would read 8 and 90."""
    text = node.value.replace("_", "")
    if ":" in text:
        return node.value
    return int(text) if text.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


def _construct_float(loader: Any, node: yaml.ScalarNode) -> float | str:
    return node.value if ":" in node.value else loader.construct_yaml_float(node)


_Loader.add_constructor(f"{_TAG}int", _construct_int)
_Loader.add_constructor(f"{_TAG}float", _construct_float)
_Loader.add_constructor(f"{_TAG}timestamp", lambda loader, node: node.value)
# OmegaConf saves a path under this tag.
_Loader.add_multi_constructor(
    f"{_TAG}python/object/apply:pathlib.", lambda loader, name, node: Path(*loader.construct_sequence(node))
)
# YAML 1.1 would leave numbers such as 08, 1e-4, 1.5e3, -.5 and .5e3 as text.
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(r"[-+]?0[0-9]+$"), list("-+0"))
_FLOAT = r"[-+]?([0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+|\.[0-9]+([eE][-+]?[0-9]+)?)$"
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(_FLOAT), list("-+.0123456789"))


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
    if pasted := _UNICODE_SPACE.search(text):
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
        # In a shell argument, # and ": " belong to the value, and start no YAML comment or mapping.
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
        if "recursive" in problem:
            problem = "recursive aliases are not supported"
        elif "\t" in found:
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
