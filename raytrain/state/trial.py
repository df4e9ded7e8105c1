"""A trial: its settings, its evaluations and its files."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

from raytrain.errors import Failure
from raytrain.formatting import counted, number
from raytrain.state.objective import WORST_POSSIBLE, Objective, RankKey

Status = Literal["running", "completed", "stopped", "diverged", "failed"]
# A worker's time is split into these parts.
TIMERS = ("setup", "data", "compute", "evaluation", "figures", "checkpoint")
# The columns of the history table, beside the metrics and the loss terms.
HISTORY_COLUMNS = {"trial_id": "string", "step": "int64", "weights": "string", "objective": "double"}
HISTORY_COLUMNS |= {"lr": "double", "effective_lr": "double", "updates": "int64", "clones": "int64"}
# A weight set is the raw weights, or their EMA with one decay.
RAW = "raw"
# None stands for a value that is not finite, which JSON cannot hold.
Numbers = dict[str, float | None]


def finite_or_none(values: Mapping[str, float]) -> Numbers:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def set_name(decay: float | None) -> str:
    return RAW if decay is None else f"ema_{decay!r}"


def set_decay(name: str) -> float | None:
    return float(name.removeprefix("ema_")) if name.startswith("ema_") else None


@dataclass(frozen=True)
class Evaluation:
    """A trial's scores on the validation split at one step."""

    step: int
    # Counts this run's evaluations from 1. Schedulers compare trials at equal numbers.
    number: int
    # Metrics by weight set.
    scores: dict[str, Numbers]
    # The best weight set, and its objective.
    weights: str
    objective: float
    # Learning rates, and means of the loss terms since the evaluation before.
    training: Numbers
    # The driver adds an index into the trial's segments, the trial's worker time so far, and the checkpoint
    # that was taken here, which is deleted once nothing needs it.
    segment: int = 0
    seconds: float = 0.0
    checkpoint: str | None = None

    @property
    def metrics(self) -> Numbers:
        return self.scores[self.weights]

    def among(self, objective: Objective, weight_sets: Sequence[str]) -> "Evaluation | None":
        """As it would be with only these weight sets. None if they have no score."""
        if not (names := [name for name in weight_sets if name in self.scores]):
            return None
        value = self.scores[name := objective.best_of(self.scores, names)][objective.metric]
        return None if value is None else replace(self, weights=name, objective=value)


def score_of(curve: Sequence[Evaluation], objective: Objective) -> Evaluation | None:
    """The one of these evaluations that is the score, or their mean at the last one's step."""
    if not curve:
        return None
    if objective.score == "best":
        return min(curve, key=lambda each: objective.rank_key(each.metrics))
    if objective.score == "last":
        return curve[-1]
    # An evaluation stands for all the reports since the one before, since a script's are thinned.
    counts = [max(after - before, 1) for before, after in pairwise([0, *(each.number for each in curve)])]
    return mean_of(curve, counts, like=curve[-1])


def mean_of(evaluations: Sequence[Evaluation], counts: Sequence[int], like: Evaluation) -> Evaluation:
    """Each metric's weighted mean over the evaluations that have it, in the place of those of `like`."""

    def mean(terms: list[tuple[Any, int]]) -> float:
        total = sum(count for _, count in terms)
        if len(values := {value for value, _ in terms}) == 1 and None not in values:
            # Rounding must not push a constant metric over its limit.
            return values.pop()
        return math.nan if None in values else sum(value * count for value, count in terms) / total

    pairs, by_name = list(zip(evaluations, counts, strict=True)), defaultdict(list)
    for evaluation, count in pairs:
        for name, value in evaluation.metrics.items():
            by_name[name].append((value, count))
    metrics = finite_or_none({name: mean(terms) for name, terms in by_name.items()})
    return replace(like, scores={like.weights: metrics}, objective=mean([(e.objective, n) for e, n in pairs]))


@dataclass(frozen=True)
class LogPoint:
    """Means over the training steps since the point before: the loss, the gradient norm and so on."""

    step: int
    values: Numbers
    # The driver adds an index into the trial's segments.
    segment: int = 0

    @property
    def tagged(self) -> Numbers:
        """By the names of their charts in W&B and TensorBoard."""
        return {f"train/{name}": value for name, value in self.values.items()}

    def __str__(self) -> str:
        names = {"loss": "loss", "effective_lr": "learning rate", "grad_norm": "gradient norm"}
        return ", ".join(
            f"{name} {number(self.values[key])}" for key, name in names.items() if key in self.values
        )

    @staticmethod
    def rounded(step: int, values: Mapping[str, float]) -> "LogPoint":
        """There are many, and the state is saved as text."""
        return LogPoint(step, finite_or_none({name: float(f"{value:.6g}") for name, value in values.items()}))


@dataclass(frozen=True)
class SnapshotRef:
    """A snapshot: the file with all of a trial's weight sets at one step."""

    step: int
    updates: int
    # A NaN had set the weights back this often by then.
    resets: int
    file: str = ""


@dataclass
class ConfigSegment:
    """The settings that a trial has from `step` on. Only a clone has more than one."""

    # The swept keys. Inactive ones are left out.
    params: dict[str, Any]
    # Every key in which the resolved config differs from the sweep's.
    values: dict[str, Any]
    step: int = 0
    parent_trial: str | None = None
    # The draw is the number of the searcher's suggestion. It seeds `sample_from` functions.
    draw: int | None = None
    # An index into the sweep's proxies. None is the full size.
    proxy: int | None = None


@dataclass
class Trial:
    """One configuration, and all that has come of training it. A paused trial counts as running."""

    id: str
    segments: list[ConfigSegment]
    is_baseline: bool = False
    # A run that repeats a trial with a fresh seed names that trial.
    source_trial: str | None = None
    status: Status = "running"
    step: int = 0
    total_steps: int = 0
    # 0 if that is unknown.
    epoch_steps: int = 0
    evaluations: list[Evaluation] = field(default_factory=list)
    # A script that has started again reports anew, while `evaluations` stay as the scheduler has seen them.
    latest_run: list[Evaluation] | None = None
    # The index into `curve` of the evaluation whose weights it keeps. That is its score, unless a mean is.
    best_index: int | None = None
    mean: Evaluation | None = None
    reset_steps: list[int] = field(default_factory=list)
    # Worker time, by the names in `TIMERS`.
    seconds: dict[str, float] = field(default_factory=dict)
    items: int = 0
    parameter_count: int = 0
    peak_memory_bytes: int = 0
    # Files of the sweep's folder. The newest checkpoint is last; the weights are those of `best_index`.
    checkpoints: list[str] = field(default_factory=list)
    weights: str | None = None
    # The baseline also keeps the best among the weight sets that the user's config has by itself.
    baseline_weights: str | None = None
    snapshots: list[SnapshotRef] = field(default_factory=list)
    figures: dict[str, str] = field(default_factory=dict)
    # Why it diverged or failed.
    failure: Failure | None = None
    log_points: list[LogPoint] = field(default_factory=list)
    # Under `average_over`, each run is a trial with this one's id and a name. This one's steps count the
    # completed runs, and its evaluations are their means so far.
    runs: "list[Trial]" = field(default_factory=list)
    run_name: str = ""

    @property
    def draw(self) -> int | None:
        return self.segments[0].draw

    @property
    def proxy(self) -> int | None:
        return self.segments[0].proxy

    @property
    def worker_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def position(self) -> str:
        """How far it has come, in words."""
        return f"after {counted(self.step, 'run')}" if self.runs else f"at step {self.step}"

    @property
    def is_at_end(self) -> bool:
        """A script's length is 0 until it has completed."""
        return 0 < self.total_steps <= self.step

    @property
    def curve(self) -> list[Evaluation]:
        """The evaluations that its score and its files come from."""
        return self.evaluations if self.latest_run is None else self.latest_run

    @property
    def best(self) -> Evaluation | None:
        """Its score, by the sweep's rule."""
        return self.mean or (None if self.best_index is None else self.curve[self.best_index])

    def rescore(self, objective: Objective) -> None:
        self.best_index = self.mean = None
        if (score := score_of(self.curve, objective)) and objective.score == "mean":
            self.best_index, self.mean = len(self.curve) - 1, score
        elif score:
            self.best_index = self.curve.index(score)

    @property
    def best_segment(self) -> ConfigSegment:
        return self.segments[self.best.segment if self.best else -1]

    @property
    def objective(self) -> float | None:
        """None for a trial that is not ranked."""
        return self.best.objective if self.best and self.status not in ("diverged", "failed") else None

    def history(self) -> list[LogPoint | Evaluation]:
        """In the order of their steps. Of a script that has started again, it is the latest start's."""
        entries: list[LogPoint | Evaluation] = [*self.log_points, *self.curve]
        return sorted(entries, key=lambda entry: (entry.segment, entry.step))

    def rank_key(self, objective: Objective) -> RankKey:
        return objective.rank_key(self.best.metrics) if self.best else WORST_POSSIBLE

    def best_among(self, objective: Objective, weight_sets: Sequence[str]) -> Evaluation | None:
        """None for a trial that is not ranked."""
        return None if self.objective is None else self.score_by(objective, weight_sets)

    def score_by(self, objective: Objective, weight_sets: Sequence[str] = ()) -> Evaluation | None:
        """Its score by this objective, had it only these weight sets. An empty list stands for all."""
        if self.runs:
            found = [run.score_by(objective, weight_sets) for run in self.runs if run.status == "completed"]
            scores = [score for score in found if score]
            return mean_of(scores, [1] * len(scores), like=scores[0]) if scores and all(found) else None
        curve = [each.among(objective, weight_sets) for each in self.curve] if weight_sets else self.curve
        return score_of([each for each in curve if each], objective)

    def drop_files(self) -> None:
        self.weights, self.baseline_weights, self.checkpoints, self.snapshots = None, None, [], []
