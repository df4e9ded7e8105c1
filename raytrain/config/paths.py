"""The files that a config names."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from raytrain.config.trees import Tree
from raytrain.config.typed import plain, taking
from raytrain.config.uris import uri_of

# Each file's size and time of change in seconds, by its path relative to the named one's parent.
Manifest = dict[str, tuple[int, int]]


def input_paths(config: Any) -> dict[str, Path]:
    """Every `Path` that is read, by dotted key. Those in a list have their position as a last part."""
    return {".".join(map(str, route)): path for route, path in _paths(config, ())}


def data_paths(config: Any) -> list[Path]:
    """`data.path`, which a family may let be a list."""
    return [path for _, path in _paths(config.data.path, ())]


def with_paths_moved(config: Any, move: Callable[[Path], Path | None]) -> Tree:
    """The config's values, with `move(path)` for each input that is no URI. None leaves a key as it is."""
    tree = plain(config)
    for (*parents, name), path in _paths(config, ()):
        if not uri_of(path) and (moved := move(path)):
            reduce(getitem, parents, tree)[name] = str(moved)
    return tree


def _paths(value: Any, route: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Path]]:
    # The cache is written, not read.
    if isinstance(value, Path) and route != ("data", "cache"):
        yield route, value
    for name, part in _parts(value).items():
        yield from _paths(part, (*route, name))


def _parts(value: Any) -> Mapping[Any, Any]:
    """A section's `implied_paths()` gives, by unset field, the files that are read if they exist.

    They stay out of the config, where they would outlive the path that they were found beside.
    """
    if is_dataclass(value):
        parts = {field.name: getattr(value, field.name) for field in fields(value) if field.init}
        return parts | implied() if (implied := taking(getattr(value, "implied_paths", None))) else parts
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else {}


def files_under(path: Path, is_left_out: Callable[[Path], bool] = lambda child: False) -> list[Path]:
    """The file itself, or a folder's files in order, through links and without hidden ones."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    children = sorted(c for c in path.iterdir() if not (c.name.startswith(".") or is_left_out(c)))
    ancestors = {path.resolve(), *(parent.resolve() for parent in path.parents)}
    return [
        file
        for child in children
        if not (child.is_symlink() and child.resolve() in ancestors)
        for file in files_under(child, is_left_out)
    ]


def _is_no_source(path: Path) -> bool:
    """In a script's folder: caches, logs, environments and the folders of sweeps."""
    marks = ("pyvenv.cfg", "conda-meta", "sweep.json")
    return path.name in ("__pycache__", "wandb") or (
        path.is_dir() and any((path / m).exists() for m in marks)
    )


def manifest_of(path: Path, is_project: bool = False) -> Manifest:
    facts = {
        file: file.stat() for file in (files_under(path, _is_no_source) if is_project else files_under(path))
    }
    return {str(f.relative_to(path.parent)): (s.st_size, int(s.st_mtime)) for f, s in facts.items()}
