"""What is run for each trial, and how a trial's values reach it. It is pickled for the workers."""

import inspect
import json
import os
import pickle
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from raytrain.config.trees import Tree, flatten, value_at, within
from raytrain.config.typed import plain
from raytrain.errors import require
from raytrain.recording import REPORTS_VARIABLE
from raytrain.state.objective import Objective
from raytrain.storage.layout import COMMAND_FILE
from raytrain.trainables.protocol import Worker
from raytrain.trainables.script.command import Command, TrialValues

PARAMS_FILE, WANDB_CONFIG_FILE = "params.json", "wandb_config.yaml"
# These names lie in a trial's scratch folder.
TRIAL_DIR, REPORTS_FILE = "files", "reports"
# Between SIGTERM and SIGKILL.
GRACE_SECONDS = 30.0
_HERE = Path(__file__).parent
_STARTUP = str(_HERE / "startup")
# These variables describe the worker, or a W&B run of the caller's. A script would take them for its own.
_NOT_INHERITED = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR"]
_NOT_INHERITED += ["MASTER_PORT", "WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_RESUME"]

# Each key maps to its place in the nested space.
Routes = dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Function:
    pickled: bytes
    # The function takes `seed` and `trial_dir` only if it names them as parameters.
    takes: list[str]
    # The function's process must find modules where the caller's program does.
    search_path: list[Path]

    @staticmethod
    def of(function: Callable) -> "Function":
        import cloudpickle

        require(callable(function), f"function must be a function, got {function!r:.60}")
        parameters = list(inspect.signature(function).parameters.values())
        takes = [each.name for each in parameters[1:] if each.name in ("seed", "trial_dir")]
        try:
            inspect.signature(function).bind({}, **dict.fromkeys(takes))
        except TypeError as error:
            require(
                False, f"the function must take a dict of values, and may take seed and trial_dir: {error}"
            )
        # A space file is imported under a name of its own, which no other process knows.
        modules = [
            m for name, m in list(sys.modules.items()) if getattr(m, "__raytrain_file__", None) == name
        ]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            pickled = cloudpickle.dumps(function)
        except (TypeError, pickle.PicklingError) as error:
            require(False, f"the function uses a value that cannot be sent to another process: {error}")
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return Function(pickled, takes, [Path(entry).resolve() for entry in sys.path])


@dataclass(frozen=True)
class Script:
    program: Command | Function
    folder: Path
    objective: Objective
    pattern: str | None = None
    routes: Routes = field(default_factory=dict)
    # The swept keys that can only arrive through `wandb.config`.
    unpassed: list[str] = field(default_factory=list)
    # A key is passed on only if the other keys have the values that its condition lists.
    conditions: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    # The originals are the tuples and dicts that the user has written, since the state holds them as JSON
    # does.
    originals: dict[str, list[Any]] = field(default_factory=dict)
    grace_seconds: float = field(default_factory=lambda: GRACE_SECONDS)

    def values(
        self, config: Tree, trial_dir: str, json_file: str, variable: Callable[[str], str]
    ) -> TrialValues:
        """A key without a value is left out, so that the script's own default holds."""
        leaves = flatten(config)
        flat = {
            key: value_at(leaves, key) for key in self.routes if any(within(leaf, key) for leaf in leaves)
        }
        flat = {key: self._as_written(key, v) for key, v in flat.items() if self._is_active(key, leaves)}
        nested: Tree = {}
        for key, value in flat.items():
            *parents, name = self.routes[key]
            section = nested
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = value
        return TrialValues(flat, nested, config["seed"], trial_dir, json_file, variable)

    def _is_active(self, key: str, leaves: Tree) -> bool:
        if isinstance(self.program, Command) and key in self.program.placeholders():
            return True
        needs = self.conditions.get(key, {}).items()
        return all(
            value_at(leaves, other) in values and self._is_active(other, leaves) for other, values in needs
        )

    def _as_written(self, key: str, value: Any) -> Any:
        originals = self.originals.get(key, []) if isinstance(self.program, Function) else []
        stored = json.loads(json.dumps(value))
        return next((each for each in originals if json.loads(json.dumps(plain(each))) == stored), value)

    def prepare(self, config: Tree, folder: Path, scratch: Path) -> list[str]:
        """Write what the trial reads into `scratch`, and give its command. `folder` is where it will run."""
        (scratch / TRIAL_DIR).mkdir()
        values = self.values(config, str(scratch / TRIAL_DIR), str(scratch / PARAMS_FILE), variable_of)
        for name, content in _value_files(values).items():
            (scratch / name).write_bytes(content)
        if isinstance(self.program, Command):
            # `env PYTHONPATH=...` must not hide what adapts `wandb`.
            words = self.program.filled(values)
            own = f"PYTHONPATH={_STARTUP}{os.pathsep}"
            return [
                re.sub("^PYTHONPATH=", lambda _: own, word) if words[0] == "env" else word for word in words
            ]
        named = {name: values.seed if name == "seed" else scratch / TRIAL_DIR for name in self.program.takes}
        moved = (
            folder / p.relative_to(self.folder) if p.is_relative_to(self.folder) else p
            for p in self.program.search_path
        )
        call = list(map(str, moved)), self.program.pickled, values.nested, named, self.objective.metric
        (scratch / "call").write_bytes(pickle.dumps(call))
        return [sys.executable, str(_HERE / "call.py"), str(scratch / "call")]

    def reproduction(self, config: Tree, trial_id: str) -> tuple[str | None, dict[str, bytes]]:
        """The trial's command for a shell, and the files with which it can be run again."""
        # A name between two NULs, which no argument can hold, is a variable of the shell.
        values = self.values(
            config, f"rerun-{trial_id}", f"\0best\0/{PARAMS_FILE}", lambda name: f"\0{name}\0"
        )
        files = _value_files(values)
        if not isinstance(self.program, Command):
            return None, {PARAMS_FILE: files[PARAMS_FILE]}
        words = self.program.filled(values)
        lines = [
            "#!/bin/sh",
            "set -e",
            'best=$(cd "$(dirname "$0")" && pwd)',
            f"cd {shlex.quote(str(self.folder))}",
            # A rerun gets what a trial has: the same Python, `import raytrain`, and W&B without an account.
            f'export PATH={shlex.quote(_python_folder())}:"$PATH"',
            f'export PYTHONPATH={shlex.quote(_STARTUP)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        ]
        if any(values.trial_dir in word for word in words):
            lines.append(f"mkdir -p {values.trial_dir}")
        if self.program.unused(values.flat) or self.program.is_wandbs:
            lines.append(f'export WANDB_SWEEP_PARAM_PATH="$best/{WANDB_CONFIG_FILE}"')
        else:
            del files[WANDB_CONFIG_FILE]
        command = " ".join(map(_quoted, words))
        return command, files | {COMMAND_FILE: os.fsencode("\n".join([*lines, command, ""]))}


def _quoted(word: str) -> str:
    parts = (
        f'"${{{part}}}"' if n % 2 else part and shlex.quote(part) for n, part in enumerate(word.split("\0"))
    )
    return "".join(parts) or "''"


def _value_files(values: TrialValues) -> dict[str, bytes]:
    for_wandb = yaml.safe_dump(
        {"wandb_version": 1} | {k: {"value": v} for k, v in plain(values.nested).items()}
    )
    return {
        PARAMS_FILE: json.dumps(plain(values.nested), indent=2).encode() + b"\n",
        WANDB_CONFIG_FILE: for_wandb.encode(),
    }


def variable_of(name: str) -> str:
    require(name in os.environ, f"the command has ${{envvar:{name}}}, but {name} is not set")
    return os.environ[name]


def search_path() -> str:
    """With no environment activated, `python` and `torchrun` are those beside raytrain."""
    folders = [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    is_activated = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    return os.pathsep.join(folders if is_activated else reversed(folders))


def _python_folder() -> str:
    return str(Path(shutil.which("python", path=search_path()) or sys.executable).parent)


def environment_for(worker: Worker, scratch: Path) -> dict[str, str]:
    environment = {"OMP_NUM_THREADS": str(worker.threads), "WANDB_ERROR_REPORTING": "false"}
    environment |= {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    if worker.gpu_ids is not None:
        environment |= {
            "CUDA_VISIBLE_DEVICES": ",".join(worker.gpu_ids),
            "OMP_NUM_THREADS": str(worker.threads),
        }
    return environment | {
        "PATH": search_path(),
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        REPORTS_VARIABLE: str(scratch / REPORTS_FILE),
        "WANDB_SWEEP_PARAM_PATH": str(scratch / WANDB_CONFIG_FILE),
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(scratch / TRIAL_DIR),
        "WANDB_CONSOLE": "off",
        "WANDB_SILENT": "true",
    }
