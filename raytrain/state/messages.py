"""What a worker is asked to do, and what it answers. Each request gets exactly one result."""

import math
from dataclasses import dataclass, field
from typing import Any

from raytrain.errors import Failure
from raytrain.state.trial import Evaluation, Numbers


@dataclass
class TrainRequest:
    """Go on with the worker's trial for about `seconds`, or until an evaluation or a periodic checkpoint."""

    trial_id: str
    seconds: float
    save_at_end: bool = False
    figures_at_end: bool = False
    # An evaluation returns its best weights if their cost is lower than this.
    cost_to_beat: float = -math.inf


@dataclass(kw_only=True)
class StartRequest(TrainRequest):
    """Take up a trial, from its start or from a checkpoint, and train."""

    config: dict[str, Any]
    checkpoint: bytes | None = None
    # What the data must sum to, where the driver has seen the same data.
    data_checksum: str | None = None


@dataclass
class SaveRequest:
    """Take a checkpoint of the worker's trial where it stands."""

    trial_id: str


@dataclass
class TestRequest:
    """Score finished weights in a clean state, on the validation and test splits, and draw their figures."""

    trial_id: str
    config: dict[str, Any]
    weights: bytes
    # Where the weights were evaluated, which settles the `train.changes` in force.
    step: int = 0
    data_checksum: str | None = None


Request = TrainRequest | SaveRequest | TestRequest


@dataclass
class WorkerResult:
    """Where the trial stands after a request, and what the request has produced."""

    step: int = 0
    total_steps: int = 0
    reset_steps: list[int] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    items: int = 0
    parameter_count: int = 0
    peak_memory_bytes: int = 0
    evaluation: Evaluation | None = None
    checkpoint: bytes | None = None
    weights: bytes | None = None
    figures: dict[str, bytes] = field(default_factory=dict)
    # From a test: the metrics on both splits.
    val: Numbers | None = None
    test: Numbers | None = None
    # Also the form of an item, if the model can be built from that alone.
    input_spec: Any = None
    # Why the trial can go no further, if so.
    divergence: str | None = None
    failure: Failure | None = None
    is_io_error: bool = False
    # A failure that leaves the training itself intact.
    figures_failure: Failure | None = None
