"""What a worker is asked to do, and what it answers. Files go by name: see `transfer`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

from raytrain.errors import Failure
from raytrain.formatting import duration
from raytrain.output import logger
from raytrain.state.objective import BEST_POSSIBLE, WORST_POSSIBLE, Objective, RankKey
from raytrain.state.trial import Evaluation, LogPoint, Numbers, SnapshotRef
from raytrain.storage.files import File


@dataclass
class TrainRequest:
    """Go on with the worker's trial for about `seconds`, or until an evaluation or a periodic checkpoint."""

    trial_id: str
    seconds: float
    save_at_end: bool = False
    figures_at_end: bool = False
    # The objective has the sweep's constraints and further objectives. None stands for the trainable's own.
    objective: Objective | None = None
    # An evaluation returns its best weights if they stand better than this.
    to_beat: RankKey = BEST_POSSIBLE
    # The baseline also returns the best weights among the weight sets that the user's config has by itself.
    baseline_sets: list[str] = field(default_factory=list)
    baseline_to_beat: RankKey = BEST_POSSIBLE
    # A worker may go on unasked until the evaluation of this number, where the scheduler decides.
    wait_at: float = 0
    is_baseline: bool = False

    def following(self, result: "WorkerResult") -> "TrainRequest | None":
        """What the driver would ask next, where that is certain."""
        if (
            result.failure
            or result.divergence
            or result.restart_with
            or result.has_quit
            or not result.can_go_on
            or (result.evaluation and result.evaluation.number >= self.wait_at)
        ):
            return None
        same = {each.name: getattr(self, each.name) for each in fields(TrainRequest)}
        if not self.objective or self.objective.score == "best":
            same["to_beat"] = min(self.to_beat, result.rank_key)
            same["baseline_to_beat"] = min(self.baseline_to_beat, result.baseline_rank_key)
        return TrainRequest(**same)


@dataclass(frozen=True)
class Rendezvous:
    """Where the workers of one stretch of a trial find each other."""

    host: str
    port: int
    name: str
    # NCCL refuses two ranks on one GPU.
    backend: str


@dataclass(kw_only=True)
class StartRequest(TrainRequest):
    """Take up a trial, from its start or from a checkpoint, and train."""

    config: dict[str, Any]
    # The swept values, for the log.
    params: dict[str, Any] = field(default_factory=dict)
    # Under `average_over`, this names one of the trial's runs, as in "fold=1". It is safe as a file name.
    run_name: str = ""
    # An index into the sweep's proxies. None is the full size.
    proxy: int | None = None
    checkpoint: File | None = None
    # The data must have this checksum, if the checks have seen the same data.
    data_checksum: str | None = None
    # A packed trial may share a process with other trials, if all their steps are captured.
    is_packed: bool = False
    # An exact trial would rather continue from its start than from a checkpoint that changes its course.
    must_be_exact: bool = False
    rendezvous: Rendezvous | None = None


@dataclass(kw_only=True)
class PauseCheckRequest(StartRequest):
    """Train a few steps from a checkpoint. Without one, first train a few steps and take it."""

    def following(self, result: "WorkerResult") -> None:
        return None


@dataclass(frozen=True)
class PauseCheckResult:
    """What those steps have given."""

    numbers: dict[str, float]
    # Each worker gives a digest of the batch that follows.
    batches: list[str | None]
    tolerance: float

    def difference(self, other: "PauseCheckResult") -> str | None:
        for name, value in self.numbers.items():
            theirs = other.numbers.get(name, math.nan)
            if math.isfinite(value) and not math.isclose(value, theirs, rel_tol=self.tolerance):
                return f"{name} is {theirs:.7g} after a checkpoint, and {value:.7g} without one"
        return None if self.batches == other.batches else "the batches after a checkpoint are other ones"


@dataclass
class StopRequest:
    """Have the worker's trial save where it stands. It trains no further."""

    trial_id: str


@dataclass
class TestRequest:
    """Score finished weights in a clean state, on the validation and test splits, and draw their figures."""

    trial_id: str
    config: dict[str, Any]
    weights: File
    # The step at which the weights were evaluated settles which `train.changes` are in force.
    step: int = 0
    data_checksum: str | None = None
    wants_figures: bool = True


@dataclass
class RefineRequest:
    """Rebuild and score averages of many lengths from a trial's snapshots."""

    trial_id: str
    config: dict[str, Any]
    snapshots: list[SnapshotRef]
    files: list[File]
    objective: Objective
    to_beat: RankKey
    data_checksum: str | None = None


@dataclass
class CheckRequest:
    """Call a function of the trainable's own before any trial, where the data and the memory are."""

    # The function is called with the runner.
    check: Callable[[Any], Any]
    config: dict[str, Any]
    trial_id: str = "checks"


class Halt:
    """Tells a trial that is going on unasked to wait after its next result."""


class End:
    """Frees a slot. A trial that is still on a request is killed, and its loss is the answer."""


# The requests that begin a stretch: the time that one process spends on one trial.
FirstRequest = StartRequest | TestRequest | RefineRequest | CheckRequest
WorkerRequest = FirstRequest | TrainRequest | StopRequest
Message = WorkerRequest | Halt | End


@dataclass
class WorkerResult:
    """Where the trial stands after a request, and what the request has produced."""

    step: int = 0
    total_steps: int = 0
    reset_steps: list[int] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    items: int = 0
    parameter_count: int = 0
    epoch_steps: int = 0
    peak_memory_bytes: int = 0
    # A worker should train this many such trials at once. None means that this is not known.
    pack_size: int | None = None
    # A trial has room if the next one's CUDA context fits beside it. None means that this is not known.
    has_room: bool | None = None
    log_points: list[LogPoint] = field(default_factory=list)
    evaluation: Evaluation | None = None
    rank_key: RankKey = WORST_POSSIBLE
    baseline_rank_key: RankKey = WORST_POSSIBLE
    checkpoint: File | None = None
    weights: File | None = None
    # The baseline's weights are None where they are the same file as `weights`.
    baseline_weights: File | None = None
    # The file of a snapshot, and where the run stood.
    snapshot: File | None = None
    snapshot_ref: SnapshotRef | None = None
    figures: dict[str, File] = field(default_factory=dict)
    # A script runs on between requests. It counts as running for as long as it has more to tell.
    is_running: bool = False
    has_exited: bool = False
    # The program's process, which is no descendant of the child.
    program_pid: int | None = None
    # A script is complete once it has ended well, and only then is its length known.
    is_complete: bool = False
    # A script is interrupted if its whole job has got SIGTERM. Its exit status then says nothing.
    is_interrupted: bool = False
    # The evaluation that was told last, if more metrics have come since.
    amended: Evaluation | None = None
    # A test gives the metrics on both splits.
    val: Numbers | None = None
    test: Numbers | None = None
    # A test also gives the form of an item, if the model can be built from that alone.
    input_spec: Any = None
    # A check gives its function's value here, and a refinement its scores.
    found: Any = None
    # The output is what the trial has printed meanwhile, with the worker's own lines on it.
    output: str = ""
    # The driver shows each warning and each note once.
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Why the trial can go no further, if so.
    divergence: str | None = None
    failure: Failure | None = None
    is_io_error: bool = False
    # Every trial would fail so, and may take hours to show that.
    is_mistake_of_all: bool = False
    # The user has left the debugger with `quit`.
    has_quit: bool = False
    # Why a checkpoint of this trial lacks some of its state, if it does.
    why_unsaved: str | None = None
    # The trial must go back to its last checkpoint, and it and all later ones need these settings.
    restart_with: dict[str, Any] = field(default_factory=dict)
    # A failure that leaves the training itself intact.
    figures_failure: Failure | None = None
    # If the request names a damaged file or the storage keeps failing, the result holds nothing else.
    damaged_file: str | None = None
    storage_error: str | None = None
    # The worker has gone on unasked, and another result will follow.
    goes_on: bool = False
    # Ray's id of the worker's node.
    node: str = ""

    @property
    def can_go_on(self) -> bool:
        return self.is_running or self.step < self.total_steps

    def fail(self, failure: Failure, error: BaseException) -> "WorkerResult":
        self.failure, self.is_io_error = failure, isinstance(error, OSError)
        return self

    def show_messages(self, shown: set[str]) -> None:
        for show, messages in ((logger.info, self.notes), (logger.warning, self.warnings)):
            for message in messages:
                if message not in shown:
                    shown.add(message)
                    show(message)

    def files(self) -> list[File]:
        tensors = [self.checkpoint, self.weights, self.baseline_weights, self.snapshot]
        return [*filter(None, tensors), *self.figures.values()]


@dataclass(frozen=True)
class WorkerLost:
    """The trial's process is gone, and its request with it."""

    reason: str
    # A trial that only went down with another one has not failed.
    counts_as_failure: bool
    node: str = ""
    # If any trial of a pack may be the cause, this is the size to try next. If no size would do, it is
    # lasting.
    pack_limit: int | None = None
    is_lasting: bool = False
    is_timeout: bool = False
    # The stack is where the trial was last seen, and the output what it had printed since its last result.
    stack: str = ""
    output: str = ""

    @property
    def in_full(self) -> str:
        return f"{self.reason}. It was last seen at:\n{self.stack}" if self.stack else self.reason

    @classmethod
    def with_pack(cls, reason: str, size: int, is_lasting: bool = False) -> "WorkerLost":
        return cls(reason, False, pack_limit=max(size // 2, 1), is_lasting=is_lasting)


@dataclass(frozen=True)
class Stalled:
    """A trial has been on its request for long. It is still at work, and its answer is yet to come."""

    seconds: float
    stack: str = ""

    def __str__(self) -> str:
        where = f", and was last seen at:\n{self.stack}" if self.stack else ""
        return f"has been silent for {duration(self.seconds)}{where}"


Answer = WorkerResult | WorkerLost | Stalled
