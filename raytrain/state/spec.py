"""What the user has asked of a sweep, in the form that is stored with it."""

import math
import re
import shlex
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from raytrain.config.schema import EmaConfig
from raytrain.config.trees import Tree
from raytrain.formatting import setting
from raytrain.redaction import concealed, note_secrets, redacted
from raytrain.state.objective import Objective
from raytrain.state.trial import RAW, set_name

_SEED = "{seed}"


def proxy_name(values: dict[str, Any]) -> str:
    return "the proxy " + ",".join(f"{key}={setting(value)}" for key, value in values.items())


@dataclass
class Axis:
    """A swept key, as far as a report needs to know it."""

    # The text is for people, and the code is Python with `tune` imported. A function has no code.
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
class ScriptSpec:
    """Of a sweep over a command or a function."""

    # The command still has its placeholders. A function has None.
    command: list[str] | None
    pattern: str | None
    has_baseline: bool
    metrics: str | None = None

    def __post_init__(self) -> None:
        """All secrets look alike, so a resume may bring a new token, or take it from another variable."""
        note_secrets(self.command or [])
        self.command = self.command and [redacted(word, "***") for word in self.command]

    def described(self) -> dict[str, str]:
        return {
            "the command": shlex.join(self.command) if self.command else "a function",
            "the pattern": self.pattern or "unset",
            "the pattern of the metrics files": self.metrics or "unset",
            "the baseline": "given" if self.has_baseline else "unset",
        }

    def only_adds_seed_to(self, old: "ScriptSpec") -> bool:
        """Whether the command differs only in passing `{seed}`, in new words or in place of a number."""
        # A word may itself be a command, as after `sh -c`.
        words, before = " ".join(self.command or []).split(), " ".join(old.command or []).split()
        pattern = ""
        for word, following in pairwise([*words, ""]):
            is_flag = (word.startswith("-") and following == _SEED) or (word == "env" and _SEED in following)
            is_optional = is_flag or re.fullmatch(r"([\w.+-]+=)?" + re.escape(_SEED), word)
            pattern += (
                "(" + re.escape(f" {word}").replace(re.escape(_SEED), r"\d+") + ")" + "?" * bool(is_optional)
            )
        return _SEED in "".join(words) and bool(re.fullmatch(pattern, "".join(f" {word}" for word in before)))


@dataclass
class WarmStart:
    """What is kept of an earlier sweep, so that a resume does not need its folder."""

    folder: str
    # The values of its trials.
    params: list[dict[str, Any]]
    # An index into those, a time from 0 to 1, and the normal score then.
    scores: list[tuple[int, float, float]]


@dataclass
class SweepSpec:
    """What was asked for, the last time that the command ran."""

    command: Literal["tune", "train"]
    # The baseline's resolved config.
    config: Tree
    objective: Objective
    config_file: str
    space_file: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)
    # The defaults that have changed since the sweep began. They hold wherever the user has set no value.
    old_defaults: dict[str, Any] = field(default_factory=dict)
    space: dict[str, Axis] = field(default_factory=dict)
    # The decays that every trial tracks, if they are swept that way.
    decays: Axis | None = None
    # Each trial runs once for each combination of these values. The config has the first ones.
    average_over: dict[str, list[Any]] = field(default_factory=dict)
    # Each proxy has the values that make the training cheaper, by dotted key. The cheapest comes first.
    proxies: list[dict[str, Any]] = field(default_factory=list)
    # The search ends once a completed trial has this score.
    target: float | None = None
    train_baseline: bool = True
    trials: int = 1
    # Dear proxies leave many trials to the full size. Unless the user has set `trials`, this bounds the bill.
    most_at_full_size: int | None = None
    scheduler: str = "fifo"
    search: str = "random"
    # The steps at which the scheduler can stop or clone a trial. None if Ray does not tell.
    rungs: list[int] | None = field(default_factory=list)
    code_digest: str = ""
    data_fingerprint: str = ""
    # This digest is of the weights that `train.init_from` names.
    start_digest: str = ""
    # Each key under `model` that names a file or a folder maps to its digest.
    file_digests: dict[str, str] = field(default_factory=dict)
    # These are of swept paths and of data in memory. A key is a name, and may say on a second line which
    # kind of machine its digest holds on. A resume compares those that it has too.
    data_digests: dict[str, str] = field(default_factory=dict)
    # The config keys that the data depends on.
    data_keys: list[str] = field(default_factory=list)
    # The form of an item, if the baseline's model can be built from that alone.
    input_spec: Any = None
    script: ScriptSpec | None = None
    # A script takes no seed unless its command or its function asks for one.
    takes_seed: bool = True
    # Whose files stay in `trials/ID/files/`.
    keep_files: Literal["all", "best"] = "all"
    warm_start: WarmStart | None = None
    # The report offers these commands to confirm the winner and to resume, and says in which folder to type
    # them.
    confirm_command: str | None = None
    resume_command: str | None = None
    typed_in: str | None = None
    # The time left follows from the budget and the work, in full trainings, of the search and of what follows
    # it.
    expected_trainings: float | None = None
    extra_trainings: int = 0
    budget_seconds: float | None = None

    def __post_init__(self) -> None:
        """This also cleans what an earlier release has stored."""
        self.config, self.overrides = concealed(self.config), concealed(self.overrides)
        self.confirm_command = self.confirm_command and redacted(self.confirm_command)
        self.resume_command = self.resume_command and redacted(self.resume_command)

    @property
    def baseline_sets(self) -> list[str]:
        """The weight sets of the user's config by itself, if the baseline tracks swept decays as well."""
        return [RAW, *map(set_name, EmaConfig(self.config["ema"]["decay"]).decays)] if self.decays else []

    @property
    def early_scores_count(self) -> bool:
        """Whether an unfinished trial can beat a completed one.

        A family's best score comes with its weights, and more training could only improve it.
        """
        return not self.script and self.curve_objective.score == "best"

    @property
    def runs_per_trial(self) -> int:
        return math.prod(map(len, self.average_over.values()))

    @property
    def curve_objective(self) -> Objective:
        """Its rule gives a trial's score from that trial's own evaluations, which may be means already."""
        return replace(self.objective, score="last") if self.average_over else self.objective

    @property
    def step_name(self) -> str:
        """What a trial's steps count."""
        return "run" if self.average_over else "step"

    @property
    def averaged(self) -> str:
        return " and ".join(f"{key}={','.join(map(str, each))}" for key, each in self.average_over.items())

    def accept_added_seed(self, new: "SweepSpec") -> bool:
        """Takes the new command if that only adds `{seed}`, since scores on any seed are comparable."""
        if not (self.script and new.script and new.script.only_adds_seed_to(self.script)):
            return False
        self.script.command = new.script.command
        return True

    @property
    def name(self) -> str:
        file = Path(self.space_file or self.config_file)
        return file.parent.name or file.stem if self.is_sweep and file.stem == "space" else file.stem

    @property
    def is_sweep(self) -> bool:
        """False for the single run of `train`, which is never ranked and can be trained further."""
        return self.command == "tune"
