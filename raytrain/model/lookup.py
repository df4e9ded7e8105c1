"""Finding a family's class from the config's `family` value."""

import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from raytrain.errors import InputError, require, suggest
from raytrain.model import user_modules
from raytrain.model.definition import check_definition
from raytrain.model.family import Family
from raytrain.model.importing import import_file, import_module, search_last
from raytrain.model.user_code import user_code

BUILT_IN = ("diffusion", "keypoints", "pdmp", "flow", "policy")


def anchored(family: str, folder: Path) -> str:
    """The same family, named so that it is found from any working directory."""
    where, _, name = family.rpartition(":")
    if where.endswith(".py"):
        return f"{(folder / Path(where).expanduser()).resolve()}:{name}"
    # A package beside the config is searched last, so that it hides nothing that is installed.
    package = folder.resolve() / where.partition(".")[0]
    if where and (package.is_dir() or package.with_suffix(".py").is_file()):
        search_last(package.parent)
    return family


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
    require(
        getattr(module, "__file__", None),
        f"{family} is defined in a notebook or a console, where no worker can import it: move it into a file",
    )
    user_modules.remember(user_code(family))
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


def use_current_code(family: str, folder: Path) -> dict[str, ModuleType]:
    """Makes `family` refer to the files now in its folder. Returns the modules that were unloaded."""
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
