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
    if path.suffix.lower() in (".yaml", ".yml"):
        # This loads SciPy.
        from raytrain.search.wandb_sweeps.reading import read_wandb_sweep

        return read_wandb_sweep(path, config)
    require(path.suffix == ".py", f"{path}: a search space is a Python file or a W&B sweep's YAML file")
    try:
        _refuse_repeated_keys(path)
        module = import_file(path)
    except SyntaxError as error:
        line = f", line {error.lineno}" * bool(error.lineno)
        raise InputError(f"{error.filename or path}{line}: {error.msg}") from error
    except (ValueError, TypeError, AssertionError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename == str(path)]
        is_refused = "/tune/search/sample.py" in frames[-1].filename or "Sweep.__init__" in str(error)
        if not (own and is_refused):
            raise
        key = ".".join(_keys_around(ast.parse(path.read_bytes()), own[-1]))
        problem = f"{key}: " * bool(key) + " ".join(str(error).split())
        raise InputError(f"{path}, line {own[-1].lineno}: {problem}") from error
    sweep = getattr(module, "sweep", None)
    if not isinstance(sweep, Sweep):
        raise InputError(f"{path} must define `sweep = raytrain.Sweep(...)`")
    return sweep


def _refuse_repeated_keys(path: Path) -> None:
    """Python would silently keep the last one."""
    for node in ast.walk(ast.parse(path.read_bytes(), str(path))):
        seen = set()
        for key in node.keys if isinstance(node, ast.Dict) else []:
            if isinstance(key, ast.Constant):
                require(
                    key.value not in seen, f"{path}, line {key.lineno}: found duplicate key {key.value!s}"
                )
                seen.add(key.value)


def _keys_around(module: ast.Module, frame: traceback.FrameSummary) -> list[str]:
    """The keys of the dicts that hold the expression which a frame is at, outermost first."""
    place = (frame.lineno or 0, frame.colno or 0)
    return [
        str(key.value)
        for node in ast.walk(module)
        if isinstance(node, ast.Dict)
        for key, value in zip(node.keys, node.values, strict=True)
        if isinstance(key, ast.Constant)
        and (value.lineno, value.col_offset) <= place < (value.end_lineno or 0, value.end_col_offset or 0)
    ]
