"""The user's modules in this process. Python imports a name once, but a process may see many versions."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from raytrain.errors import is_users_file
from raytrain.model.user_code import UserCode


@dataclass
class _Source:
    file: Path
    content: bytes


_sources: dict[str, _Source] = {}
_pinned: dict[Path, bytes] = {}
_CACHED: Any = type(cache(id))


class _PinnedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_pinned[Path(self.path)], self.path, "exec", dont_inherit=True)


class _PinnedFinder:
    @staticmethod
    def find_spec(name: str, *where: Any) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, *where)
        return (
            spec_of(name, Path(spec.origin).resolve())
            if spec and spec.origin and _is_pinned(spec.origin)
            else spec
        )


def _is_pinned(file: str) -> bool:
    return is_users_file(file) and Path(file).resolve() in _pinned


def pin(root: Path, files: dict[str, bytes]) -> None:
    """Have these files imported with these contents, so that an edit never enters a sweep that is running."""
    if not _pinned:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _PinnedFinder)
    _pinned.update({root / name: content for name, content in files.items()})


def spec_of(name: str, file: Path) -> ModuleSpec | None:
    loader = _PinnedLoader(name, str(file)) if file in _pinned else None
    return importlib.util.spec_from_file_location(name, file, loader=loader)


def remember(code: UserCode) -> None:
    contents = {code.root / name: content for name, content in code.files.items()} if code.root else {}
    for name, file in _files().items() if contents else ():
        if file in contents:
            _sources.setdefault(name, _Source(file, contents[file]))


def loaded() -> list[ModuleType]:
    return [sys.modules[name] for name in _sources if name in sys.modules]


def mention(text: str) -> bool:
    return any(os.fsencode(text) in source.content for source in _sources.values())


def clear_caches() -> None:
    for function in _caches():
        function.cache_clear()


def _caches() -> Iterator[Any]:
    """Each `functools.cache` that the user's modules and their classes define."""
    for module in loaded():
        owners = [module, *(value for value in vars(module).values() if isinstance(value, type))]
        for member in [member for owner in owners for member in vars(owner).values()]:
            function = member.__func__ if isinstance(member, staticmethod | classmethod) else member
            if isinstance(function, _CACHED) and function.__module__ == module.__name__:
                yield function


def put_back(modules: dict[str, ModuleType]) -> None:
    sys.modules.update(modules)
    for name, module in modules.items():
        if parent := sys.modules.get(name.rpartition(".")[0]):
            setattr(parent, name.rpartition(".")[2], module)


def unload_edited() -> bool:
    """If a remembered file has changed, take up what is on the disk now."""
    now = {name: s.file.read_bytes() if s.file.is_file() else None for name, s in _sources.items()}
    edited = [
        _sources[name].file.parent for name, content in now.items() if content != _sources[name].content
    ]
    # The whole project is unloaded, since a module that imports an edited one holds parts of it.
    stale = [
        name for name, s in _sources.items() if any(_root(name, s.file) in (e, *e.parents) for e in edited)
    ]
    _drop(stale)
    for name in stale:
        if (content := now[name]) is None:
            del _sources[name]
        else:
            _sources[name].content = content
    return bool(stale)


def unload_namesakes(root: Path) -> dict[str, ModuleType]:
    """Drop the user's modules whose names stand for other files in `root`."""
    names = []
    for name, file in (_files() | {name: source.file for name, source in _sources.items()}).items():
        path = root.joinpath(*name.split("."))
        own = next(
            (f for f in (path / "__init__.py", path.with_name(f"{path.name}.py")) if f.is_file()), None
        )
        if own and own.resolve() != file:
            names.append(name)
            _sources.pop(name, None)
    return _drop(names)


def _root(name: str, file: Path) -> Path:
    return file.parents[name.count(".") + (1 if file.name == "__init__.py" else 0)]


def _files() -> dict[str, Path]:
    files = {
        name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())
    }
    return {
        name: Path(file).resolve()
        for name, file in files.items()
        if isinstance(file, str)
        and file.endswith(".py")
        and is_users_file(file)
        and not name.startswith("__")
    }


def _drop(names: list[str]) -> dict[str, ModuleType]:
    dropped = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    for name in dropped:
        # The package must forget the module too, or `from package import module` would still find it.
        with suppress(KeyError, AttributeError):
            delattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2])
    return dropped
