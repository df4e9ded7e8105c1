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

from raytrain.errors import InputError, require, suggest
from raytrain.model.definition import check_definition
from raytrain.model.family import Family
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
    module = _family_module(where)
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


def _family_module(where: str) -> ModuleType:
    try:
        return import_file(Path(where)) if where.endswith(".py") else _import_module(where)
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
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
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
        yield
    finally:
        under_import.pop()
        logger.disabled, results.disabled = disabled


def _import_module(name: str) -> ModuleType:
    # `python -m` searches the working directory; the `raytrain` command must find the same modules.
    _search_last(Path.cwd())
    try:
        with _importing(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"family: no module named '{name}'") from error
        raise
