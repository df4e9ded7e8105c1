"""Finding the `Sweep` that a SPACE argument names."""

import ast
import re
import traceback
from pathlib import Path

from raytrain.config.loader import shipped_file
from raytrain.driver.sweep import Source, Sweep
from raytrain.errors import InputError, is_users_file, one_line, require
from raytrain.model.importing import import_file

_NO_SWEEP = (
    "{} must define `sweep = raytrain.Sweep(...)`. To sweep a script, give --space, and its command after --"
)


def read_sweep(name: str, config: str | None, has_proxies: bool = False) -> Sweep:
    path = shipped_file(name, "search_spaces", ".py", Path.cwd())
    if path.suffix.lower() in (".yaml", ".yml"):
        # This import loads SciPy, which only a W&B file needs so early.
        from raytrain.search.wandb_sweeps.sweep_file import read_wandb_sweep

        arguments = read_wandb_sweep(path, config, has_proxies)
        folder, routes = arguments.pop("folder", path.parent), arguments.pop("routes", None)
        return Sweep(**arguments, _source=Source(path, folder, routes))
    require(path.suffix == ".py", f"{path}: a search space is a Python file or a W&B sweep's YAML file")
    try:
        # Importing a training script would run it.
        require(re.search(rb"[Ss]weep|import \*", path.read_bytes()), _NO_SWEEP.format(path))
        _refuse_repeated_keys(path)
        module = import_file(path)
    except SyntaxError as error:
        line = f", line {error.lineno}" if error.lineno else ""
        raise InputError(f"{error.filename or path}{line}: {error.msg}") from error
    except (ValueError, TypeError, AssertionError) as error:
        # A domain or an argument that is refused gets one line. A bug in the user's code keeps its traceback.
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if is_users_file(frame.filename)]
        is_refused = own and (own[-1] is not frames[-1] or "Sweep.__init__" in str(error))
        if isinstance(error, InputError) or not is_refused or own[-1].filename != str(path):
            raise
        raise InputError(f"{path}, line {own[-1].lineno}: {one_line(error)}") from error
    if not isinstance(found := getattr(module, "sweep", None), Sweep):
        raise InputError(_NO_SWEEP.format(path))
    return found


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
