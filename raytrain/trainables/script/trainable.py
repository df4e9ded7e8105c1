"""A command or a function, as something to sweep."""

import json
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any

from raytrain.config.schema import ScalingConfig, WandbConfig
from raytrain.config.trees import Tree, differences, flatten, nest, value_at, within
from raytrain.config.typed import build, listed_conditions, plain
from raytrain.errors import Failure, InputError, require, suggest
from raytrain.formatting import settings
from raytrain.messages import CheckRequest
from raytrain.output import logger
from raytrain.redaction import concealed
from raytrain.state.averages import runs_of
from raytrain.state.objective import Objective
from raytrain.state.spec import ScriptSpec, SweepSpec
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.storage.folder import Folder
from raytrain.storage.layout import BEST, COMMAND_FILE, FILES, ModelFiles
from raytrain.trainables.protocol import Checker, Measurement, PreflightResult, SweptKey, Values, Workload
from raytrain.trainables.script import sources
from raytrain.trainables.script.command import Command
from raytrain.trainables.script.constants import Constants
from raytrain.trainables.script.environment import search_path
from raytrain.trainables.script.function import Function
from raytrain.trainables.script.measure import measure
from raytrain.trainables.script.metric_files import check_glob
from raytrain.trainables.script.printed import compiled
from raytrain.trainables.script.project import Project
from raytrain.trainables.script.reproduction import IN_BEST, reproduction
from raytrain.trainables.script.runner import ScriptWorkload
from raytrain.trainables.script.script import Routes, Script, stored_key, variable_of

_SECTIONS: dict[str, Any] = {"scaling": ScalingConfig, "wandb": WandbConfig}
# The keys that are raytrain's own, and do not reach the script.
OWN_KEYS = [f"{name}.{each.name}" for name, section in _SECTIONS.items() for each in fields(section)]


@dataclass(frozen=True)
class Program:
    """What the user has said about the thing to run."""

    runs: Command | Callable
    folder: Path
    routes: Routes
    pattern: str | None = None
    baseline: Values | None = None
    # The file that makes the `Sweep`.
    caller: Path | None = None
    conditions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    # Each key maps to the values that are written out in the space or the baseline.
    options: Mapping[str, list[Any]] = field(default_factory=dict)
    metrics: str | None = None
    resume_with: list[str] | None = None
    shared: list[str] = field(default_factory=list)
    proxy_keys: list[str] = field(default_factory=list)
    trains_baseline: bool = True


class ScriptTrainable:
    """A `Trainable` that runs each trial as a process of its own.

    `fixed` has the plain values of the space and of the command line, and `swept` the other keys.
    """

    is_script, has_checkpoints, needs_pause_check = True, False, False
    fixed_keys: list[str] = []
    derived_keys: list[str] = []

    def __init__(
        self, program: Program, objective: Objective, fixed: Values, swept: Sequence[str], checker: Checker
    ) -> None:
        self._program, self._checker, routes = program, checker, dict(program.routes)
        command = program.runs if isinstance(program.runs, Command) else None
        own = {key: value for key, value in fixed.items() if key in OWN_KEYS and key not in routes}
        self.scaling, self.wandb = (
            build(kind, nest(own).get(name), name) for name, kind in _SECTIONS.items()
        )
        require(self.scaling.workers == 1, "a script runs on one worker: give that more CPUs or GPUs instead")
        require(
            command or not program.resume_with,
            'a function takes no words, so give resume_with="": it finds what it has saved in its trial_dir',
        )
        # A continued trial's command has the most words.
        self._longest = command and replace(command, words=command.words + (program.resume_with or []))
        named = self._longest.placeholders() if self._longest else []
        routes |= {key: (key,) for key in fixed if key in named and key not in routes}
        given = (program.baseline or {}) | {key: value for key, value in fixed.items() if key not in own}
        # The full size has no value for these keys of the proxies, and so needs the script's default.
        defaulted = [key for key in program.proxy_keys if not any(within(leaf, key) for leaf in given)]
        for key in defaulted:
            for meant in get_close_matches(key, [name for name in [*given, *named] if name not in routes]):
                raise InputError(f"a proxy has the unknown key '{key}': did you mean '{meant}'?")
        for key in given:
            known = [*routes, "seed", *(OWN_KEYS if within(key, *_SECTIONS) else [])]
            hint = ". A value that is not swept goes into the command" if command and "." not in key else ""
            require(within(key, "seed", *routes), f"'{key}' is not in the space: {suggest(key, known)}{hint}")
        for outer, inner in permutations(routes, 2):
            is_whole = any(isinstance(o, tuple | list | dict) for o in program.options.get(outer, []))
            require(
                not (is_whole and within(inner, outer)),
                f"the space has both {outer} and {inner}, which lies inside it",
            )
        require(
            "trial_dir" not in routes, "trial_dir is the trial's folder, and cannot be a key of the space"
        )
        self._routes = routes
        self.baseline = flatten(nest(self._stored({"seed": 0} | given)))
        require(
            type(self.baseline.get("seed")) is int, f"seed must be a whole number, got {given.get('seed')!r}"
        )
        if self._longest:
            self._longest.check(routes)
        if program.pattern is not None:
            compiled(program.pattern, objective.metric)
        if program.metrics is not None:
            require(program.pattern is None, "scores come from a pattern or from metrics: give only one")
            check_glob(program.metrics, program.shared)
        runs = program.runs if isinstance(program.runs, Command) else Function.of(program.runs)
        unused = command.unused(routes) if command else []
        is_passed = not command or command.has("seed") or ("seed" in routes and "seed" not in unused)
        seed = None if is_passed else self.baseline["seed"]
        constants = Constants.of(
            command.words if command else [], program.folder, unused, program.shared, seed
        )
        unpassed = [key for key in unused if not (constants and key in constants.names)]
        for key in defaulted:
            require(
                command and key not in named,
                f"a proxy sets {key}, so the full size needs a value too: use --baseline {key}=VALUE",
            )
            require(
                key not in unpassed,
                f"a proxy sets {key}, which the command never passes: put {{{key}}} or {{args}} into it. "
                "If the script reads wandb.config, give the full size's value in the baseline",
            )
        conditions = {key: listed_conditions(needs) for key, needs in program.conditions.items()}
        originals = {
            key: [o for o in own if isinstance(o, tuple | list | dict)]
            for key, own in program.options.items()
        }
        self.script = Script(
            runs,
            program.folder,
            objective,
            program.pattern,
            routes,
            [key for key in unpassed if key in swept or key in program.proxy_keys],
            conditions,
            originals,
            program.metrics,
            program.resume_with,
            constants,
            is_offline=self.wandb.mode in ("offline", "disabled"),
            proxy_keys=program.proxy_keys,
        )
        self.keeps_progress = program.resume_with is not None
        words = command.words if command else None
        self._project = Project.of(program.folder, program.shared, words, self.keeps_progress)
        self.has_baseline = program.baseline is not None
        is_only_a_size = program.baseline and all(within(k, *program.proxy_keys) for k in program.baseline)
        if is_only_a_size or not program.trains_baseline:
            # A function has no defaults that the sweep could know of.
            self.has_baseline &= not self._lacking(named if command else swept, self.baseline)
        if self.has_baseline:
            self._require_placeholders(self.baseline, "the baseline needs a value for it")

    def _lacking(self, keys: Sequence[str], values: Values) -> list[str]:
        return [
            key for key in keys if not any(within(leaf, stored_key(key, self._routes)) for leaf in values)
        ]

    def _require_placeholders(self, values: Values, remedy: str) -> None:
        for key in self._lacking(self._longest.placeholders() if self._longest else [], values):
            raise InputError(f"the command has {{{key}}}, so {remedy}")

    def _stored(self, values: Values) -> Values:
        return {stored_key(key, self._routes): value for key, value in concealed(_storable(values)).items()}

    def resolve(self, params: Values) -> Values:
        return self.baseline | self._stored(params)

    def shrunk(self, params: Values, proxy: Values) -> Values:
        return self.resolve(params | proxy)

    def proxy_run(self, proxy: Values) -> PreflightResult:
        return self._run

    def value_of(self, key: str, values: Values) -> Any:
        return value_at(self.baseline | values, stored_key(key, self._routes))

    def warmup_steps(self, values: Values) -> int:
        return 0

    def preflight(self) -> PreflightResult:
        runs, folder = self._program.runs, self._program.folder
        if isinstance(runs, Command):
            self._check_program(runs)
            code, digests = (
                sources.command_code(runs.words, folder),
                sources.settings_digests(runs.words, folder),
            )
            name, words = str(sources.main_file(runs.words, folder) or Path(runs.words[0]).name), runs.words
        else:
            code, digests = sources.function_code(runs, self._program.caller), {}
            name, words = getattr(getattr(runs, "func", runs), "__name__", "function").strip("<>"), None
        spec = SweepSpec("train", nest(self.baseline), self.script.objective, name, code_digest=code.digest())
        spec.script = ScriptSpec(words, self.script.pattern, self.has_baseline, self.script.metrics)
        spec.file_digests = digests
        spec.data_digests = sources.data_digests((words or [])[1:], folder, list(self._program.shared))
        # A script's length is known only once it has ended.
        self._run = PreflightResult(spec, 0, 1, code)
        return self._run

    def takes(self, name: str) -> bool:
        program, constants = self.script.program, self.script.constants
        if name == "seed" and constants and constants.seeds:
            return True
        return name in self.script.routes or (
            program.has(name) if isinstance(program, Command) else name in program.takes
        )

    def _check_program(self, command: Command) -> None:
        """The nodes of a cluster may have what this machine lacks."""
        if self._checker.is_on_cluster:
            return
        for name in command.variables():
            variable_of(name)
        folder, (program, *rest) = self._program.folder, command.words
        if "{" not in program and not shutil.which(
            folder / program if "/" in program else program, path=search_path()
        ):
            hint = ""
            if (folder / program).is_file():
                hint = ". To run that file, put its interpreter before it, as in `python train.py`"
            elif "=" in program:
                hint = ". To set a variable, begin the command with `env`"
            raise InputError(f"no such program: {program}{hint}")
        if (
            rest
            and Path(program).name.startswith("python")
            and rest[0].endswith(".py")
            and "{" not in rest[0]
        ):
            require((folder / rest[0]).is_file(), f"no such file: {rest[0]}. The command runs in {folder}")

    def check_trials(self, samples: Sequence[Values], keys: Mapping[str, SweptKey], first_rung: int) -> None:
        for values in samples:
            remedy = "it needs a value also where only_if leaves it out: give a baseline, or use {args}"
            self._require_placeholders(flatten(nest(self.baseline | values)), remedy)

    def conflicts(self, old: SweepSpec, new: SweepSpec) -> list[str]:
        if not (old.script and new.script):
            return ["it swept a family"]
        was, now = (flatten(spec.config) | spec.script.described() for spec in (old, new) if spec.script)
        return [f"{key} was {a}, now {b}" for key, (a, b) in differences(was, now).items()]

    def check_options(self, spec: SweepSpec, confirm: bool, refine_ema: bool) -> None:
        require(not refine_ema, "--refine-ema needs a family with an ema.decay, and this sweep runs a script")
        if confirm and not self.takes("seed"):
            is_command = isinstance(self.script.program, Command)
            how = "the command has no {seed}" if is_command else "the function takes no `seed`"
            logger.warning(f"{how}, so --confirm can tell something only if the script is random by itself")

    def measure(self, segment: ConfigSegment, pack_size: int) -> Measurement:
        config = nest(self.baseline | segment.values)
        given = segment.params | {key: self.value_of(key, segment.values) for key in self._program.proxy_keys}
        logger.info(f"Trying the script on this machine, with {settings(given) or 'its own values'}")
        with self.staged(None):
            result = self._checker.answer(
                self, CheckRequest(partial(measure, config, self.script.objective), config)
            )
        if isinstance(found := result.failure or result.found, Failure):
            raise found.as_error()
        return found

    def has_changed(self, spec: SweepSpec) -> bool:
        """Only trials that run in the user's folder itself read its files anew."""
        if self._project.is_mirrored:
            return False
        with suppress(InputError):
            now = self.preflight().spec if isinstance(self.script.program, Command) else spec
            return (now.code_digest, now.file_digests) != (spec.code_digest, spec.file_digests)
        return False

    @contextmanager
    def staged(self, folder: Folder | None) -> Iterator[None]:
        with self._project.staged(folder) as self._project:
            yield

    def workload(self) -> Workload:
        return ScriptWorkload(self.script, self._project, self.scaling.reuse_workers)

    def local_device(self) -> None:
        return None

    def places(self, state: SweepState, trial: Trial, folder: Folder) -> list[str]:
        config = state.config_of(trial.best_segment)
        if (command := self._reproduction(config, trial.id, runs_of(state.spec, trial))[0]) == IN_BEST:
            command = shlex.join(["sh", str(folder / BEST / COMMAND_FILE)])
        saved = [name for name in folder.names(f"{BEST}/{FILES}") if name != f"{BEST}/{FILES}/wandb"]
        files = f"Files:   {folder / BEST}{'' if saved else ' (the trial saved no files of its own)'}"
        return [f"Command: {command}", files] if command else [files]

    def export(self, config: Tree, summary: dict[str, Any]) -> ModelFiles:
        runs = {run["run_name"]: run["params"] for run in summary.get("runs") or []}
        command, files = self._reproduction(config, summary["trial_id"], runs or {"": {}})
        return ModelFiles(files, summary | {"command": command})

    def rerun_files(self, state: SweepState, trial: Trial) -> dict[str, bytes]:
        config = state.config_of(trial.segments[-1])
        return self._reproduction(config, trial.id, runs_of(state.spec, trial))[1]

    def _reproduction(
        self, config: Tree, trial_id: str, runs: dict[str, Values]
    ) -> tuple[str | None, dict[str, bytes]]:
        configs = {name: nest(flatten(config) | self._stored(values)) for name, values in runs.items()}
        return reproduction(self.script, self._project, trial_id, configs)


def _storable(values: Values) -> Values:
    for key, value in (values := plain(values)).items():
        try:
            has_nul = "\\u0000" in json.dumps(value, allow_nan=False).replace("\\\\", "")
        except (TypeError, ValueError):
            raise InputError(
                f"{key} cannot be {value!r:.60}: values are finite numbers, text, true, false and None, "
                "or lists and dicts of those"
            ) from None
        require(not has_nul, f"{key} has a NUL character, which no command can be given")
    return values
