"""Finding a family's class from the config's `family` value."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from raytrain import seeds
from raytrain.errors import InputError, require, suggest
from raytrain.model import user_modules
from raytrain.model.definition import check_definition
from raytrain.model.family import Family
from raytrain.model.user_code import user_code
from raytrain.output import logger, results

BUILT_IN = ("diffusion", "keypoints", "pdmp", "flow", "policy")


# The user's files that are being run for their definitions.
under_import: list[str] = []


def anchored(family: str, folder: Path) -> str:
    """The same family, named so that it is found from any working directory."""
    where, _, name = family.rpartition(":")
    if where.endswith(".py"):
        return f"{(folder / Path(where).expanduser()).resolve()}:{name}"
    # A package beside the config. It comes last, so that it hides nothing that is installed.
    package = folder.resolve() / where.partition(".")[0]
    if where and (package.is_dir() or package.with_suffix(".py").is_file()):
        _search_last(package.parent)
    return family


def _search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@cache
def find_family(family: str) -> type[Family]:
    where, _, name = family.rpartition(":")
    if not where:
        require(
            family in BUILT_IN,
            f"unknown family '{family}': {suggest(family, BUILT_IN)} "
            "(your own is FILE.py:CLASS or MODULE:CLASS)",
        )
        where, name = f"raytrain.families.{family}.family", family.capitalize()
    imported_before = set(sys.modules)
    module = _family_module(where)
    require(
        getattr(module, "__file__", None),
        f"{family} is defined in a notebook or a console, where no worker can import it: move it into a file",
    )
    user_modules.remember(user_code(family), imported_before)
    families = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Family) and value is not Family
    }
    require(
        name in families,
        f"{where} has no subclass of raytrain.Family named '{name}': {suggest(name, families)}",
    )
    check_definition(families[name])
    return families[name]


def import_again(family: str) -> None:
    """Run the user's modules once more, which empties their caches and resets their globals.

    Data must be loaded again afterwards, since `load_data` may have set some of those globals.
    """
    user_modules.clear_caches()
    if dropped := user_modules.unload():
        find_family.cache_clear()
        try:
            find_family(family)
        except Exception:
            # Some can run only once, as they register something with a library.
            user_modules.put_back(dropped)


def use_current_code(family: str, folder: Path) -> dict[str, ModuleType]:
    """Have `family` stand for the files that are in its folder now. Gives the modules that gave way."""
    where = family.rpartition(":")[0]
    root = (folder / Path(where).expanduser()).resolve().parent if where.endswith(".py") else folder.resolve()
    is_edited, namesakes = user_modules.unload_edited(), user_modules.unload_namesakes(root) if where else {}
    if is_edited or namesakes:
        find_family.cache_clear()
        importlib.invalidate_caches()
    if namesakes:
        sys.path.insert(0, str(root))
    return namesakes


def _family_module(where: str) -> ModuleType:
    try:
        return import_file(Path(where)) if where.endswith(".py") else import_module(where, "family")
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from error
    except ImportError as error:
        if where.endswith(".py") and "no known parent package" in str(error):
            raise InputError(
                f"{where} has a relative import: name the family as package.module:CLASS"
            ) from error
        raise


def import_file(path: Path) -> ModuleType:
    """Run a Python file as a module that can import the files beside it."""
    require(path.is_file(), f"no such file: {path}")
    # Named after its path, since two projects may each have a `family.py`.
    name = f"{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    spec = user_modules.spec_of(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__raytrain_file__"] = name
    try:
        with _importing(str(path)):
            spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextmanager
def _importing(name: str) -> Iterator[None]:
    under_import.append(name)
    # A `dictConfig` in the file disables every logger that exists.
    disabled = logger.disabled, results.disabled
    try:
        with user_modules.remembered_sources(), seeds.globals_kept():
            # What a module draws as it is imported is then the same on every worker.
            seeds.seed_globals(0)
            yield
    finally:
        under_import.pop()
        logger.disabled, results.disabled = disabled


def import_module(name: str, key: str) -> ModuleType:
    # `python -m` searches the working directory; the `raytrain` command must find the same modules.
    _search_last(Path.cwd())
    try:
        with _importing(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"{key}: no module named '{name}'") from error
        raise
