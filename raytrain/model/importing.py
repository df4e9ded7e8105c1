"""Running a user's Python files for their definitions. It needs no torch."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from raytrain import seeds
from raytrain.errors import InputError, require
from raytrain.model import user_modules
from raytrain.output import logger, results

# These files of the user's are being imported just now.
under_import: list[str] = []


def search_last(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def import_file(path: Path) -> ModuleType:
    """Run a Python file as a module that can import the files beside it."""
    require(path.is_file(), f"no such file: {path}")
    # The module is named after its path, since two projects may each have a `family.py`.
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
        with seeds.globals_kept():
            # What a module draws as it is imported is then the same on every worker.
            seeds.seed_globals(0)
            yield
    finally:
        under_import.pop()
        logger.disabled, results.disabled = disabled


def import_module(name: str, key: str) -> ModuleType:
    # `python -m` searches the working directory; the `raytrain` command must find the same modules.
    search_last(Path.cwd())
    try:
        with _importing(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"{key}: no module named '{name}'") from error
        raise
