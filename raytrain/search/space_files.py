"""Finding the `Sweep` that a SPACE argument names."""

import ast
import traceback
from pathlib import Path

from raytrain.config.reading import shipped_file
from raytrain.errors import InputError, require
from raytrain.families.lookup import import_file
from raytrain.search.sweep import Sweep


def read_sweep(name: str, config: str | None) -> Sweep:
    path = shipped_file(name, "search_spaces", ".py", Path.cwd())
    require(path.suffix == ".py", f"{path}: a search space is a Python file or a W&B sweep's YAML file")
    try:
        module = import_file(path)
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from error
    except (ValueError, TypeError, AssertionError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        is_refused = "/tune/search/sample.py" in frames[-1].filename or "Sweep.__init__" in str(error)
        if not is_refused:
            raise
        line = [frame.lineno for frame in frames if frame.filename == str(path)][-1]
        raise InputError(
            f"{path}, line {line}: {_key_at(path, line or 0)}{' '.join(str(error).split())}"
        ) from error
    sweep = getattr(module, "sweep", None)
    if not isinstance(sweep, Sweep):
        raise InputError(f"{path} must define `sweep = raytrain.Sweep(...)`")
    return sweep


def _key_at(path: Path, line: int) -> str:
    """The start of a message that names the dict key whose value is on this line, if there is one."""
    keys = [
        key.value
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if isinstance(key, ast.Constant) and value.lineno <= line <= (value.end_lineno or 0)
    ]
    return f"{keys[0]!s}: " if len(keys) == 1 else ""
