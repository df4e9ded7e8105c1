"""The files that a config names."""

from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

# Each file's size and time of change in seconds, by its path relative to the named one's parent.
Manifest = dict[str, tuple[int, int]]


def input_paths(section: Any, prefix: str = "") -> dict[str, Path]:
    """Every value of type `Path` by dotted key, other than the cache, which is written."""
    paths: dict[str, Path] = {}
    for field in fields(section):
        key, value = prefix + field.name, getattr(section, field.name)
        if is_dataclass(value):
            paths |= input_paths(value, f"{key}.")
        elif isinstance(value, Path) and key != "data.cache":
            paths[key] = value
    return paths


def files_under(path: Path) -> list[Path]:
    """The file itself, or a folder's files in order, through links and without hidden ones."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    ancestors = {path.resolve(), *(parent.resolve() for parent in path.parents)}
    return [
        file
        for child in children
        if not (child.is_symlink() and child.resolve() in ancestors)
        for file in files_under(child)
    ]


def manifest_of(path: Path) -> Manifest:
    facts = {file: file.stat() for file in files_under(path)}
    return {
        str(file.relative_to(path.parent)): (stat.st_size, int(stat.st_mtime)) for file, stat in facts.items()
    }
