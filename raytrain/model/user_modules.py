"""The user's modules in this process. Python imports a name once, but a process may see many versions."""

import gc
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from raytrain.errors import is_users_file
from raytrain.model.user_code import UserCode


@dataclass
class _Source:
    file: Path
    content: bytes
    # False where the caller's program had imported the module before raytrain did.
    is_ours: bool


# By cached function, the seed of the build that has filled it.
_filled_with: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_sources: dict[str, _Source] = {}
_CACHED: Any = type(cache(id))


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(_sources[fullname].content, self.path, "exec", dont_inherit=True)


class _Finder:
    """Imports a module again from its remembered source, so an edit never enters a sweep that is running."""

    @staticmethod
    def find_spec(name: str, *where: Any) -> ModuleSpec | None:
        if not (source := _sources.get(name)):
            return None
        return importlib.util.spec_from_file_location(
            name, source.file, loader=_Loader(name, str(source.file))
        )


def spec_of(name: str, file: Path) -> ModuleSpec | None:
    return _Finder.find_spec(name) or importlib.util.spec_from_file_location(name, file)


@contextmanager
def remembered_sources() -> Iterator[None]:
    """A context in which a module that was unloaded comes back as it was."""
    sys.meta_path.insert(0, _Finder)
    try:
        yield
    finally:
        sys.meta_path.remove(_Finder)


def remember(code: UserCode, imported_before: set[str]) -> None:
    contents = {code.root / name: content for name, content in code.files.items()} if code.root else {}
    for name, file in _files().items() if contents else ():
        if file in contents:
            _sources.setdefault(name, _Source(file, contents[file], name not in imported_before))


def loaded() -> list[ModuleType]:
    return [sys.modules[name] for name in _sources if name in sys.modules]


def unload() -> dict[str, ModuleType]:
    """Drop the modules that raytrain has imported, and whatever they hold. Gives those that were loaded.

    The caller's own stay: its classes and functions could no longer be pickled or patched.
    """
    return _drop([name for name, source in _sources.items() if source.is_ours])


def mention(text: str) -> bool:
    return any(os.fsencode(text) in source.content for source in _sources.values())


def cached_results() -> dict[str, list[Any]]:
    """By the name of each cached function, what it holds. Only the garbage collector can tell."""
    found = {}
    for function in _caches():
        held = [each for each in gc.get_referents(function) if each is not vars(function)]
        # Without a limit on its size, the results lie in a dict.
        inner = [result for each in held if type(each) is dict for result in each.values()]
        found[function.__qualname__] = [*(each for each in held if type(each) is not dict), *inner]
    return found


def clear_caches() -> None:
    for function in _caches():
        function.cache_clear()


def build_with_caches(build: Callable[[], Any], seed: int) -> Any:
    """What `build` gives, whatever earlier builds have left in the user's caches."""
    # A cached part may have random weights.
    for function in [function for function, used in _filled_with.items() if used != seed]:
        function.cache_clear()
        del _filled_with[function]
    misses = {function: function.cache_info().misses for function in _caches()}
    built = build()
    if filled := [f for f in _caches() if f.cache_info().misses != misses.get(f, 0)]:
        _filled_with.update(dict.fromkeys(filled, seed))
        # Filling a cache may draw random numbers, which a build that finds it filled would leave to others.
        del built
        built = build()
    return built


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
    # A module that imports an edited one holds parts of it. Those of other projects are left alone.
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
        # `from package import module` would still find it there.
        with suppress(KeyError, AttributeError):
            delattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2])
    return dropped
