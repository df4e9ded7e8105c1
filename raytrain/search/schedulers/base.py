"""The interface of a scheduler, and the trials as it sees them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from raytrain.search.curve_model.curves import rungs_for
from raytrain.search.curve_model.lengths import Lengths
from raytrain.search.curve_model.model import CurveModel
from raytrain.search.schedulers.rules import EVALUATIONS, Rules
from raytrain.search.schedulers.start_up import StartUp
from raytrain.search.space import Params
from raytrain.state.objective import Objective
from raytrain.state.trial import Evaluation, Status

# A trial that is ready waits only for a worker, and a paused one also for the scheduler to choose it.
LiveStatus = Literal["ready", "running", "paused"]


class Decision(Enum):
    CONTINUE = auto()
    PAUSE = auto()
    STOP = auto()


@dataclass(frozen=True)
class Run:
    """What the trials of a sweep have in common. Lengths and rungs count evaluations."""

    objective: Objective
    # A script's length is 0, since only a completed trial shows it.
    length: int
    first_rung: int
    # Only a checkpoint can be cloned.
    has_checkpoints: bool
    model: CurveModel | None = None
    # Without this, a paused trial continues from its start.
    keeps_progress: bool = True


@dataclass(eq=False)
class LiveTrial:
    """A trial as a scheduler sees it. In a replay, it has only what had happened by then."""

    id: str
    number: int
    params: Params
    is_baseline: bool
    status: LiveStatus = "ready"
    evaluations: list[Evaluation] = field(default_factory=list)

    @property
    def reached(self) -> int:
        """The number of its last evaluation."""
        return self.evaluations[-1].number if self.evaluations else 0

    def has_just_reached(self, rung: int) -> bool:
        """A script may skip numbers, so the first evaluation at or past a rung counts."""
        before = self.evaluations[-2].number if self.evaluations[1:] else 0
        return before < rung <= self.reached


@dataclass(frozen=True)
class Clone:
    """A trial goes on with these values from the checkpoint that its parent took at one evaluation."""

    trial_id: str
    parent_id: str
    evaluation_index: int
    params: Params


class LiveTrials:
    """The trials that have not ended, and what the scheduler has asked to be done to them."""

    def __init__(self) -> None:
        self.by_id: dict[str, LiveTrial] = {}
        self._waiting: set[LiveTrial] = set()
        # The search may still add a trial while more are expected. A finalist is a completed trial besides
        # the baseline.
        self.expects_more = self.has_finalist = False
        # The worker time that a trial can still get within the time budget.
        self.seconds_left: Callable[[], float] = lambda: math.inf
        # The search queue carries these out, and empties the lists.
        self.to_stop: list[str] = []
        self.to_clone: list[Clone] = []

    def having(self, status: LiveStatus) -> list[LiveTrial]:
        """In the order in which they were drawn."""
        among = self.by_id.values() if status == "running" else sorted(self._waiting, key=lambda t: t.number)
        return [trial for trial in among if trial.status == status]

    def is_waiting(self, trial_id: str) -> bool:
        return self.by_id.get(trial_id) in self._waiting

    def add(self, trial: LiveTrial) -> None:
        self.by_id[trial.id], self.expects_more = trial, True
        self._waiting.add(trial)

    def set_status(self, trial: LiveTrial, status: LiveStatus) -> None:
        if trial.id in self.by_id:
            trial.status = status
            (self._waiting.discard if status == "running" else self._waiting.add)(trial)

    def remove(self, trial: LiveTrial) -> None:
        """A trial that has not ended then runs to its end."""
        self.by_id.pop(trial.id, None)
        self._waiting.discard(trial)

    def stop(self, trial: LiveTrial) -> None:
        self.to_stop.append(trial.id)
        self.remove(trial)


class Scheduler:
    """Decides how far each trial trains. A subclass needs only `summary` and `decide`.

    A resume replays the calls of the methods `on_...`, so a scheduler keeps its memory there.
    What `decide` and `next_trial` answer is stored instead, so they may be slow or depend on the clock.
    """

    # The preview prints this sentence, with the rungs in place of any {}.
    summary = "every trial runs to the end"
    # Under a synchronous scheduler, trials wait for each other, so all must be drawn at once.
    is_synchronous = False
    # The swept keys that a clone may change.
    mutated: list[str] = []

    def __init__(self, run: Run) -> None:
        self.run, self.trials = run, LiveTrials()
        self.lengths = run.model.lengths if run.model else Lengths(run.length, run.first_rung)
        # None stands for the rungs that follow from each trial's own length.
        self.rungs = rungs_for(run.length, run.first_rung) if run.length else None
        self._start_up = StartUp()

    def decide(self, trial: LiveTrial) -> Decision:
        """For a trial at a rung, other than the baseline. It counts as paused here."""
        return Decision.CONTINUE

    def next_trial(self) -> LiveTrial | None:
        """For a free worker. None asks the search for a new trial, which comes here as a ready one.

        A paused trial that is never chosen or stopped goes on once there is nothing else to do.
        """
        return next(iter(self.trials.having("ready")), None)

    def on_add(self, trial: LiveTrial) -> None:
        """The search has drawn a trial."""

    def on_result(self, trial: LiveTrial, is_last: bool) -> None:
        """The trial has a new evaluation."""

    def on_end(self, trial: LiveTrial, status: Status) -> None:
        if status == "completed" and not self.run.length:
            self._start_up.learn(trial.evaluations)

    def on_new_lengths(self) -> None:
        """A completed trial has changed what is known of the trials' lengths."""

    def on_deadlock(self, trial: LiveTrial) -> None:
        """No trial runs, and the scheduler chooses none, although this one is paused."""

    def reserves(self) -> list[LiveTrial]:
        """The paused trials that need no worker, since they go on only if one ahead of them goes wrong."""
        return []

    def pinned_evaluation(self, trial_id: str) -> int | None:
        """The index of an evaluation of this trial from whose checkpoint a clone may yet start."""
        return None

    def rules(self) -> Rules:
        return Rules(self.summary, EVALUATIONS, self.rungs)

    def rungs_of(self, trial: LiveTrial) -> list[int]:
        """A trial whose length is only a guess has none, so that it is not stopped on that guess."""
        if self.rungs is not None:
            return self.rungs
        length = self.lengths[trial.id]
        return length.rungs if length.is_sure else []

    def is_at_rung(self, trial: LiveTrial) -> bool:
        return not trial.is_baseline and any(map(trial.has_just_reached, self.rungs_of(trial)))

    def next_decision(self, trial: LiveTrial) -> float:
        """The number of the trial's next evaluation that the scheduler may act on, or any below that."""
        if self.rungs is None:
            return 0
        later = (rung for rung in self.rungs if rung > trial.reached and not trial.is_baseline)
        return next(later, math.inf)

    def start_up(self) -> float:
        """What starting a trial or continuing one costs, in evaluations. A family's counts as nothing."""
        return self._start_up.in_evaluations(e for t in self.trials.by_id.values() for e in t.evaluations[:1])

    def is_nearly_done(self, trial: LiveTrial) -> bool:
        """Whether the rest of its run costs less than a start, as when a script reports only near its end."""
        return self.rungs is None and self.lengths[trial.id].evaluations - trial.reached < self.start_up()


class Fifo(Scheduler):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.rungs = []
