"""Everything that is known about a sweep. It is stored as one JSON file, from which all else follows."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.config.trees import Tree, flatten, nest
from raytrain.config.typed import build
from raytrain.errors import Failure, InputError, require
from raytrain.results.storage import Folder
from raytrain.training.orders import Evaluation, Numbers, Objective

RECORD_FILE = "sweep.json"
FORMAT_VERSION = 1
# How many of the best trials can be confirmed, and keep their weights for that.
FINALISTS = 3

Status = Literal["running", "completed", "stopped", "diverged", "failed"]
Event = Literal["add", "no more", "start", "result", "reminder", "last result", "end"]


@dataclass
class Axis:
    """A swept key, as far as a report needs to know it."""

    # For people, and as Python with `tune` imported. A function has no code.
    text: str
    code: str | None = None
    # The continuous part, if there is one.
    low: float | None = None
    high: float | None = None
    log: bool = False
    integer: bool = False
    # The values that are listed one by one.
    options: list[Any] = field(default_factory=list)
    only_if: dict[str, list[Any]] = field(default_factory=dict)


@dataclass
class Phase:
    """The settings that a trial has from `step` on. Only a clone has more than one phase."""

    # The swept keys. Inactive ones are left out.
    params: dict[str, Any]
    # Every key in which the resolved config differs from the sweep's.
    values: dict[str, Any]
    step: int = 0
    donor: str | None = None
    # Which of the searcher's suggestions this began as. It seeds `sample_from` functions.
    draw: int | None = None


@dataclass
class Trial:
    id: str
    phases: list[Phase]
    is_baseline: bool = False
    # Set on a run that repeats this trial with a fresh seed.
    origin: str | None = None
    status: Status = "running"
    step: int = 0
    total_steps: int = 0
    evaluations: list[Evaluation] = field(default_factory=list)
    # An index into `evaluations`.
    best_index: int | None = None
    reset_steps: list[int] = field(default_factory=list)
    # Worker time by phase.
    seconds: dict[str, float] = field(default_factory=dict)
    items: int = 0
    parameter_count: int = 0
    peak_memory_bytes: int = 0
    # Files of the sweep's folder. The newest checkpoint is last; the weights are the best evaluation's.
    checkpoints: list[str] = field(default_factory=list)
    weights: str | None = None
    figures: dict[str, str] = field(default_factory=dict)
    # Why it diverged or failed.
    failure: Failure | None = None

    @property
    def draw(self) -> int | None:
        return self.phases[0].draw

    @property
    def best(self) -> Evaluation | None:
        return None if self.best_index is None else self.evaluations[self.best_index]

    @property
    def best_phase(self) -> Phase:
        return self.phases[self.best.phase if self.best else -1]

    @property
    def objective(self) -> float | None:
        """None for a trial that is not ranked."""
        return self.best.objective if self.best and self.status not in ("diverged", "failed") else None


@dataclass
class Contender:
    """A finalist's objective on each fresh seed. None where that run diverged or failed."""

    trial_id: str
    objectives: list[float | None]
    mean: float | None = None
    deviation: float | None = None
    # How much better than the baseline it is on average, with the interval's ends.
    gain: float | None = None
    interval: list[float] | None = None


@dataclass
class Confirmation:
    seeds: list[int]
    contenders: list[Contender]
    chosen: str
    verdict: Literal["better", "tie", "baseline", "unknown"]


@dataclass
class Final:
    """The final choice, examined once."""

    weights: str
    test: Numbers | None = None
    figures: dict[str, str] = field(default_factory=dict)
    stand_in: Any = None


@dataclass
class Setup:
    """What was asked for, the last time that the command ran."""

    command: Literal["tune", "train"]
    # The baseline's resolved config.
    config: Tree
    objective: Objective
    config_file: str
    space_file: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    space: dict[str, Axis] = field(default_factory=dict)
    # The decays that every trial tracks, if they are swept that way.
    decays: Axis | None = None
    trials: int = 1
    scheduler: str = "fifo"
    search: str = "random"
    # The steps at which the scheduler can stop or clone a trial.
    rungs: list[int] = field(default_factory=list)
    code_digest: str = ""
    data_fingerprint: str = ""
    # Of the weights that `train.init_from` names.
    start_digest: str = ""
    # By key, a digest of each file or folder that `model` names.
    file_digests: dict[str, str] = field(default_factory=dict)
    # The config keys that the data depends on.
    data_keys: list[str] = field(default_factory=list)
    # The form of an item, if the baseline's model can be built from that alone.
    stand_in: Any = None


@dataclass
class Record:
    id: str
    setup: Setup
    state: Literal["running", "interrupted", "out_of_time", "finished"] = "running"
    trials: list[Trial] = field(default_factory=list)
    repeats: list[Trial] = field(default_factory=list)
    # Each (event, trial id) that the scheduler and the searcher have seen. Resuming replays them.
    events: list[tuple[Event, str]] = field(default_factory=list)
    draws: int = 0
    # What was changed between commands, a line each.
    edits: list[str] = field(default_factory=list)
    wall_seconds: float = 0.0
    confirmation: Confirmation | None = None
    final: Final | None = None
    format_version: int = FORMAT_VERSION

    @property
    def baseline(self) -> Trial | None:
        return self.trials[0] if self.trials else None

    def ranking(self) -> list[Trial]:
        """The trials that have an objective, best first. The earlier of two equals leads."""
        ranked = [trial for trial in self.trials if trial.objective is not None]
        return sorted(ranked, key=lambda trial: self.setup.objective.cost(trial.objective))

    def candidates(self) -> list[Trial]:
        """The ended trials that still have their weights, best first."""
        return [trial for trial in self.ranking() if trial.status != "running" and trial.weights]

    def finalists(self) -> list[Trial]:
        """The best trials that differ from the baseline, and from each other, in more than the seed.

        A stopped trial counts only if it leads: a full-length repeat says little about its weights.
        """
        ended = self.candidates()
        seen, finalists = [_recipe(trial) for trial in self.trials[:1]], []
        for trial in ended:
            if (trial.status == "completed" or trial is ended[0]) and _recipe(trial) not in seen:
                seen.append(_recipe(trial))
                finalists.append(trial)
        return finalists[:FINALISTS]

    def final_of(self, trial: Trial | None) -> Final | None:
        """The examination of this trial's best weights, if they have had one."""
        return self.final if trial and self.final and self.final.weights == trial.weights else None

    def winner(self) -> Trial | None:
        if self.confirmation:
            return next(trial for trial in self.trials if trial.id == self.confirmation.chosen)
        if self.setup.command == "train":
            # With nothing to rank it against, a run that went wrong late still has its best weights.
            return next((trial for trial in self.trials if trial.weights), None)
        return next((trial for trial in self.ranking() if trial.weights), None)

    def config_of(self, phase: Phase) -> Tree:
        return nest(flatten(self.setup.config) | phase.values)

    def files(self) -> set[str]:
        """The checkpoints, weights and figures that this record refers to."""
        names = set(self.final.figures.values()) if self.final else set()
        for trial in self.trials + self.repeats:
            names.update(trial.checkpoints, trial.figures.values(), filter(None, [trial.weights]))
        return names

    def snapshot(self) -> "Record":
        """A copy for another thread. It shares the evaluations and phases, which never change."""
        twin = _shallow(self)
        twin.trials, twin.repeats = ([_shallow(t) for t in trials] for trials in (self.trials, self.repeats))
        return twin

    def to_json(self) -> bytes:
        return json.dumps(self, default=vars, allow_nan=False, separators=(",", ":")).encode()


def _recipe(trial: Trial) -> list[dict[str, Any]]:
    return [{key: value for key, value in phase.params.items() if key != "seed"} for phase in trial.phases]


def _shallow(value: Any) -> Any:
    twin = copy.copy(value)
    vars(twin).update({name: part.copy() for name, part in vars(value).items() if type(part) in (list, dict)})
    return twin


def read_record(folder: Folder) -> Record:
    require(folder.has(RECORD_FILE), f"{folder} is not the folder of a sweep: it has no {RECORD_FILE}")
    stored = read_versioned(folder, RECORD_FILE, FORMAT_VERSION)
    try:
        return build(Record, stored)
    except InputError as error:
        raise InputError(f"{folder / RECORD_FILE} is damaged: {error}") from error


def read_versioned(folder: Folder, name: str, newest: int) -> dict[str, Any]:
    """A JSON file of ours, whose `format_version` is at most `newest`."""
    try:
        stored = json.loads(folder.read(name))
        version = int(stored["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / name} is damaged, or was not written by raytrain") from error
    require(version <= newest, f"{folder / name} has format {version}, which needs a newer raytrain")
    return stored
