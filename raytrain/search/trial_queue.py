"""Which trial a free worker takes next."""

import math
from collections.abc import Callable, Collection, Iterable
from itertools import filterfalse

from raytrain.errors import Failure
from raytrain.state.trial import Status, Trial


class TrialQueue:
    """Runs a fixed list of trials to the end."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self.unfinished = {trial.id: trial for trial in trials if trial.status == "running"}
        # The controller closes the trials in this list, and empties it.
        self.newly_ended: list[Trial] = []
        # The controller sets this to the worker time that a trial can still get within the time budget.
        self.seconds_left: Callable[[], float] = lambda: math.inf
        # The controller sets this to whether many trials can start at once on one worker.
        self.is_packed: Callable[[], bool] = lambda: False

    def remaining(self) -> int:
        """How many trials are still to end, at most."""
        return len(self.unfinished)

    def slots_needed(self) -> int:
        return self.remaining()

    def next_trial(self, training: Collection[str]) -> Trial | None:
        """`training` has the ids of the trials that a worker is on."""
        idle = (self.unfinished[name] for name in filterfalse(training.__contains__, self.unfinished))
        return next(filter(self.may_train, idle), None)

    def may_train(self, trial: Trial) -> bool:
        return trial.status == "running"

    def wait_at(self, trial: Trial) -> float:
        """The number of the first evaluation after which the trial might not simply go on."""
        return math.inf

    def evaluated(self, trial: Trial, may_stop: bool = True) -> None:
        if trial.is_at_end:
            self.end(trial, "completed")

    def end(self, trial: Trial, status: Status, failure: Failure | None = None) -> None:
        trial.status, trial.failure = status, failure
        del self.unfinished[trial.id]
        self.newly_ended.append(trial)

    def diverged_late(self, trial: Trial, failure: Failure) -> None:
        """A script has reported a NaN while it was being paused or stopped."""
        if trial.status == "running":
            self.end(trial, "diverged", failure)

    def pinned_checkpoint(self, trial: Trial) -> str | None:
        """A checkpoint of this trial that another may yet start from."""
        return None
