"""What a worker is asked to do, and what it answers. Files go by name: see `transfer`."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from raytrain.errors import Failure
from raytrain.state.files import File
from raytrain.state.objective import BEST_POSSIBLE, WORST_POSSIBLE, Objective, Standing
from raytrain.state.trial import Evaluation, Kept, LogPoint, Numbers


@dataclass
class TrainRequest:
    """Go on with the worker's trial for about `seconds`, or until an evaluation or a periodic checkpoint."""

    trial_id: str
    seconds: float
    save_at_end: bool = False
    figures_at_end: bool = False
    # With the sweep's constraints and further objectives. None stands for the trainable's own.
    objective: Objective | None = None
    # An evaluation returns its best weights if they stand better than this.
    to_beat: Standing = BEST_POSSIBLE
    # For the baseline, the same among the weight sets that the user's config has by itself.
    written_sets: list[str] = field(default_factory=list)
    written_to_beat: Standing = BEST_POSSIBLE
    # A worker may go on unasked until the evaluation of this number, where the scheduler decides.
    wait_at: float = 0
    is_baseline: bool = False

    def following(self, result: "WorkerResult") -> "TrainRequest | None":
        """What the driver would ask next, where that is certain."""
        is_at_end = not result.script.is_open if result.script else result.step >= result.total_steps
        if (
            result.failure
            or result.divergence
            or result.restart_with
            or is_at_end
            or (result.evaluation and result.evaluation.number >= self.wait_at)
        ):
            return None
        same = {each.name: getattr(self, each.name) for each in fields(TrainRequest)}
        same["written_to_beat"] = min(self.written_to_beat, result.written_standing)
        return replace(TrainRequest(**same), to_beat=min(self.to_beat, result.standing))


@dataclass(kw_only=True)
class StartRequest(TrainRequest):
    """Take up a trial, from its start or from a checkpoint, and train."""

    config: dict[str, Any]
    # The swept values, for the log.
    params: dict[str, Any] = field(default_factory=dict)
    checkpoint: File | None = None
    # What the data must sum to, where the driver has seen the same data.
    data_checksum: str | None = None


@dataclass
class SaveRequest:
    """Take a checkpoint of the worker's trial where it stands."""

    trial_id: str


@dataclass
class StopRequest:
    """End the worker's script, giving it time to save."""

    trial_id: str
    wants_files: bool = False


@dataclass
class TestRequest:
    """Score finished weights in a clean state, on the validation and test splits, and draw their figures."""

    trial_id: str
    config: dict[str, Any]
    weights: File
    # Where the weights were evaluated, which settles the `train.changes` in force.
    step: int = 0
    data_checksum: str | None = None
    wants_figures: bool = True


@dataclass
class RefineRequest:
    """Rebuild and score averages of many lengths from a trial's snapshots."""

    trial_id: str
    config: dict[str, Any]
    kept: list[Kept]
    files: list[File]
    objective: Objective
    to_beat: Standing
    data_checksum: str | None = None


@dataclass
class CheckRequest:
    """Call a function of the trainable's own before any trial, where the data and the memory are."""

    check: Callable[..., Any]
    trial_id: str = "checks"


Request = TrainRequest | SaveRequest | StopRequest | TestRequest | RefineRequest | CheckRequest


@dataclass
class ScriptStatus:
    # It is still running, or has more to tell. The next request must then follow it or stop it.
    is_open: bool = False
    has_exited: bool = False
    # It has ended well, and all is told.
    is_complete: bool = False
    # Since it last printed or reported anything.
    silent_seconds: float = 0.0
    # The start and the end of its output, where that is news.
    log: bytes | None = None
    # The metrics of the evaluation that was told last, if more have come since.
    amended: Numbers | None = None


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
    # How many such trials a worker should train at once, if that is known.
    pack_size: int | None = None
    log_points: list[LogPoint] = field(default_factory=list)
    evaluation: Evaluation | None = None
    standing: Standing = WORST_POSSIBLE
    written_standing: Standing = WORST_POSSIBLE
    checkpoint: File | None = None
    weights: File | None = None
    # None where they are `weights`.
    written_weights: File | None = None
    # The file of a snapshot, and where the run stood.
    snapshot: File | None = None
    kept: Kept | None = None
    figures: dict[str, File] = field(default_factory=dict)
    script: ScriptStatus | None = None
    # From a test: the metrics on both splits.
    val: Numbers | None = None
    test: Numbers | None = None
    # Also the form of an item, if the model can be built from that alone.
    input_spec: Any = None
    # From a check, what it has returned, and from a refinement, its scores.
    found: Any = None
    # What the trial has printed meanwhile, and the worker's own lines on it.
    output: str = ""
    # For the driver to show, each once.
    warnings: list[str] = field(default_factory=list)
    # Why the trial can go no further, if so.
    divergence: str | None = None
    failure: Failure | None = None
    is_io_error: bool = False
    # The worker's process can train nothing more.
    has_broken_gpu: bool = False
    # The trial must go back to its last checkpoint, and it and all later ones need these settings.
    restart_with: dict[str, Any] = field(default_factory=dict)
    # A failure that leaves the training itself intact.
    figures_failure: Failure | None = None
    # In place of all the above: the request names a file that is damaged, or the storage keeps failing.
    damaged_file: str | None = None
    storage_error: str | None = None
    # The worker has gone on unasked, and another result will follow.
    goes_on: bool = False
    # Ray's id of the worker's node.
    node: str = ""

    def files(self) -> list[File]:
        tensors = [self.checkpoint, self.weights, self.written_weights, self.snapshot]
        return [*filter(None, tensors), *self.figures.values()]
