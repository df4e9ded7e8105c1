"""What is run for each trial, and how a trial's values reach it. It is pickled for the workers."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from raytrain.config.trees import Tree, flatten, value_at, within
from raytrain.config.typed import plain
from raytrain.errors import require
from raytrain.redaction import note_secrets, revealed
from raytrain.state.objective import Objective
from raytrain.trainables.script.command import Command, TrialValues
from raytrain.trainables.script.constants import Constants, replace_script
from raytrain.trainables.script.environment import PARAMS_FILE, TRIAL_DIR, WANDB_CONFIG_FILE
from raytrain.trainables.script.function import Function

# Between SIGTERM and SIGKILL.
GRACE_SECONDS = 30.0

# Each key maps to its place in the nested space.
Routes = dict[str, tuple[str, ...]]


def stored_key(key: str, routes: Routes) -> str:
    """Hydra takes `model=big` beside `model.dropout=0.1`. In a tree, the first needs a key too."""
    is_group = key in routes and any(other.startswith(f"{key}.") for other in routes)
    return f"{key}._group_" if is_group else key


@dataclass(frozen=True)
class Script:
    program: Command | Function
    folder: Path
    objective: Objective
    pattern: str | None = None
    routes: Routes = field(default_factory=dict)
    # The swept keys, and those of the proxies, that can only arrive through `wandb.config`.
    unpassed: list[str] = field(default_factory=list)
    # A key is passed on only if the other keys have the values that its condition lists.
    conditions: dict[str, dict[str, list[Any]]] = field(default_factory=dict)
    # The originals are the tuples and dicts that the user has written, since the state holds them as JSON
    # does.
    originals: dict[str, list[Any]] = field(default_factory=dict)
    # The script's metrics are read from the files that this pattern matches in the trial's folder.
    metrics: str | None = None
    # With these words added, the command goes on from what it has saved. None if it cannot.
    resume_with: list[str] | None = None
    constants: Constants | None = None
    # `wandb.mode` has asked that no run goes online.
    is_offline: bool = False
    proxy_keys: list[str] = field(default_factory=list)
    grace_seconds: float = field(default_factory=lambda: GRACE_SECONDS)

    @property
    def follows_summary(self) -> bool:
        """A W&B sweep scores a run by its summary."""
        return isinstance(self.program, Command) and self.program.is_wandbs and self.objective.score == "last"

    def values(
        self, config: Tree, trial_id: str, trial_dir: str, json_file: str, variable: Callable[[str], str]
    ) -> TrialValues:
        """A key without a value is left out, so that the script's own default holds."""
        leaves = flatten(config)
        places = {key: stored_key(key, self.routes) for key in self.routes}
        flat = {
            key: value_at(leaves, at)
            for key, at in places.items()
            if any(within(leaf, at) for leaf in leaves)
        }
        flat = {key: self._as_written(key, v) for key, v in flat.items() if self._is_active(key, leaves)}
        nested: Tree = {}
        for key, value in flat.items():
            *parents, name = self.routes[key]
            section = nested
            for parent in parents:
                section = section.setdefault(parent, {})
            section[name] = value
        return TrialValues(flat, nested, config["seed"], trial_id, trial_dir, json_file, variable)

    def _is_active(self, key: str, leaves: Tree) -> bool:
        if isinstance(self.program, Command) and key in self._command(self.program, True).placeholders():
            return True
        needs = self.conditions.get(key, {}).items()
        return all(
            value_at(leaves, stored_key(other, self.routes)) in values and self._is_active(other, leaves)
            for other, values in needs
        )

    def _command(self, command: Command, resumes: bool) -> Command:
        return replace(command, words=command.words + (self.resume_with or [])) if resumes else command

    def _as_written(self, key: str, value: Any) -> Any:
        is_python = isinstance(self.program, Function) or (self.constants and key in self.constants.names)
        originals = self.originals.get(key, []) if is_python else []
        stored = json.loads(json.dumps(value))
        return next((each for each in originals if json.loads(json.dumps(plain(each))) == stored), value)

    def prepare(self, config: Tree, trial_id: str, folder: Path, scratch: Path, resumes: bool) -> list[str]:
        """Write what the trial reads into `scratch`, and give its command. `folder` is where it will run."""
        (scratch / TRIAL_DIR).mkdir(exist_ok=True)
        values = self.values(
            revealed(config), trial_id, str(scratch / TRIAL_DIR), str(scratch / PARAMS_FILE), variable_of
        )
        for name, content in value_files(values).items():
            (scratch / name).write_bytes(content)
        if self.constants and (copy := self.constants.copy_for(values)):
            replace_script(self.constants.file, copy, folder, self.folder)
        if isinstance(self.program, Command):
            note_secrets(words := self._command(self.program, resumes).filled(values))
            return words
        return self.program.prepare(values, self.objective.metric, self.folder, folder, scratch)


def value_files(values: TrialValues) -> dict[str, bytes]:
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
