"""YAML as people type and save it."""

import codecs
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from omegaconf._yaml import get_yaml_loader

from raytrain.errors import InputError, require

MAX_FILE_BYTES = 1_000_000
MAX_EXPANDED_NODES = 100_000
MAX_DEPTH = 50

# OmegaConf's loader reads 1e-4 as a number, refuses duplicate keys and bounds alias expansion.
_Loader = get_yaml_loader(max_yaml_expanded_nodes=MAX_EXPANDED_NODES)


def _integer(loader: Any, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 reads 010 as 8 and 1:30 as 90, which nobody means."""
    text = node.value.replace("_", "")
    if ":" in text:
        return node.value
    return int(text) if text.lstrip("+-").isdigit() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def read_yaml(path: Path) -> dict[str, Any]:
    require(path.is_file(), f"no such file: {path}")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path}: over the limit of {MAX_FILE_BYTES:,} bytes")
    return parse_document(path.read_bytes(), str(path))


def parse_document(content: bytes, source: str) -> dict[str, Any]:
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{source}, line {line}: not UTF-8 text; save the file as UTF-8") from error
    document = _parse(text, source)
    require(isinstance(document, dict), f"{source}: expected `key: value` lines, found {document!r:.60}")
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
        problem = (error.problem or "not YAML").split(" See http")[0]
        if "\t" in "".join(text.splitlines()[line : line + 1]):
            problem += " (YAML is indented with spaces, not tabs)"
        raise InputError(f"{source}, line {line + 1}: {problem}") from error
    except yaml.YAMLError as error:
        raise InputError(f"{source}: {' '.join(str(error).split())}") from error
