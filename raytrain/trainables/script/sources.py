"""The files that a script is made of, by which a resume notices that it has changed."""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from raytrain.errors import is_users_file
from raytrain.model.user_code import UserCode, code_from

# Other files that a command names may well be its output.
_SETTINGS_SUFFIXES = (".sh", ".yaml", ".yml", ".toml", ".gin", ".ini", ".cfg")


def main_file(words: list[str], folder: Path) -> Path | None:
    """The Python file that a command runs."""
    for before, word in pairwise(["", *words]):
        module = folder / word.replace(".", "/")
        named = [Path(f"{module}.py"), module / "__main__.py"] if before == "-m" else [folder / word]
        if found := next((file for file in named if file.suffix == ".py" and _is_file(file)), None):
            return found
    return None


def command_code(words: list[str], folder: Path) -> UserCode:
    if not (file := main_file(words, folder)):
        return UserCode()
    root = folder if "-m" in words and file.is_relative_to(folder) else file.parent
    # Running it will name the mistake.
    with suppress(SyntaxError, ValueError):
        return code_from(root, [file])
    return UserCode()


def settings_digests(words: list[str], folder: Path) -> dict[str, str]:
    names = (word.rpartition("=")[2] for word in words)
    files = {name: folder / name for name in names if name.endswith(_SETTINGS_SUFFIXES)}
    return {name: hashlib.sha256(f.read_bytes()).hexdigest()[:16] for name, f in files.items() if _is_file(f)}


def function_code(function: Callable, caller: Path | None) -> UserCode:
    """In the file that makes the `Sweep`, only the function counts, since the rest is often edited."""
    function = inspect.unwrap(getattr(function, "func", function))
    with suppress(OSError, TypeError, SyntaxError):
        file = Path(inspect.getfile(function)).resolve()
        if file != caller and file.is_file() and is_users_file(str(file)):
            return code_from(file.parent, [file])
        source = ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
        return UserCode(files={"function.py": source.encode()} if function.__name__ != "<lambda>" else {})
    return UserCode()


def _is_file(path: Path) -> bool:
    # An argument may be too long for a file's name.
    with suppress(OSError):
        return path.is_file()
    return False
