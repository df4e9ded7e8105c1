"""What a worker is asked to do, and what it answers. Plain values, with no need for torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from raytrain.errors import Failure, InputError, suggest

# None stands for a value that is not finite, which JSON cannot hold.
Numbers = dict[str, float | None]


def finite_or_none(values: Mapping[str, float]) -> Numbers:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


@dataclass(frozen=True)
class Objective:
    metric: str
    mode: str

    def read(self, metrics: Mapping[str, float | None]) -> float | None:
        if self.metric not in metrics:
            raise InputError(
                f"the objective '{self.metric}' is not a metric: {suggest(self.metric, metrics)}"
            )
        return metrics[self.metric]

    def cost(self, value: float | None) -> float:
        """Lower is better, and what is missing or not finite comes last."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


@dataclass
class Evaluation:
    step: int
    # Counts this run's evaluations from 1. Schedulers compare trials at equal numbers.
    number: int
    # Metrics by weight set.
    scores: dict[str, Numbers]
    # The best weight set, and its objective.
    weights: str
    objective: float
    # Rates, and means of the loss terms since the evaluation before.
    training: Numbers
    # Filled in by the controller: an index into the trial's phases, its worker time so far, and
    # the checkpoint that was taken here, which is deleted once nothing needs it.
    phase: int = 0
    seconds: float = 0.0
    checkpoint: str | None = None


@dataclass
class Order:
    """Train for about `seconds`, or until an evaluation or a periodic checkpoint."""

    trial_id: str
    seconds: float
    # Given when the worker is to take up the trial, rather than go on with it.
    config: dict[str, Any] | None = None
    checkpoint: bytes | None = None
    # What the data must sum to, where the driver has seen the same data.
    data_checksum: str | None = None
    save: bool = False
    save_at_end: bool = False
    figures_at_end: bool = False
    # An evaluation returns its best weights if their cost is lower than this.
    cost_to_beat: float = -math.inf


@dataclass
class Examination:
    """Score finished weights on the test split, and draw their figures."""

    trial_id: str
    config: dict[str, Any]
    weights: bytes
    # Where the weights were evaluated, which settles the `train.changes` in force.
    step: int = 0


@dataclass
class Outcome:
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
    test: Numbers | None = None
    # From an examination: the form of an item, if the model can be built from that alone.
    stand_in: Any = None
    # Why the trial can go no further, if so.
    divergence: str | None = None
    failure: Failure | None = None
    # A failure that leaves the training itself intact.
    figures_failure: Failure | None = None
