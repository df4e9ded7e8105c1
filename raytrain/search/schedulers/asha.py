"""Asynchronous successive halving (Li et al. 2020): at each rung, only the best share of the trials goes on.

A trial that can pause waits at its rung until it ranks high enough. Any other is judged once, on arrival.
The shares, the limit on places and the limit on waiting trials are ours, set by `benchmarks/search.py`.
"""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass, replace
from typing import NamedTuple

from raytrain.search.curve_model.curves import REDUCTION
from raytrain.search.schedulers.base import Decision, LiveTrial, Run, Scheduler
from raytrain.search.schedulers.rules import STOPS, Rules
from raytrain.state.trial import Status

# A high rate often starts slowly, and a second look at it is cheap. Finishing a trial is not.
_FIRST_SHARE, _LATER_SHARE = 1 / 2, 1 / 3
# Each waiting trial holds checkpoints, and those further back are hardly ever promoted.
_WAITING_PER_RUNG = 2
# A stop is final, and a share of a few trials says little.
_LEAST_PLACES = 2


@dataclass(frozen=True)
class EarlyTerminate:
    """The rungs of a W&B sweep file, at each of which one trial in `eta` goes on. None pauses."""

    rungs: list[int]
    eta: float

    def __str__(self) -> str:
        return f"early_terminate(first={self.rungs[0]}, last={self.rungs[-1]}, eta={self.eta:g})"


class _Queue(NamedTuple):
    """The trials that are paused at a rung, best first."""

    due: list[LiveTrial]
    behind: list[LiveTrial]
    # No further trial will come to this rung, unless one that is ahead goes wrong.
    is_closed: bool


class _Rung:
    """The trials that have come to one evaluation. The work per call does not grow with their number."""

    def __init__(self, number: int, share: float) -> None:
        self.number, self.share = number, share
        # The costs by trial, and in rising order.
        self.costs: dict[LiveTrial, float] = {}
        self._ranked: list[float] = []
        # The live trials that have no evaluation after this rung yet, and the trials that have one.
        self.arrived: set[LiveTrial] = set()
        self.passed: set[LiveTrial] = set()

    def add(self, trial: LiveTrial, cost: float) -> None:
        self.costs[trial] = cost
        insort(self._ranked, cost)

    def remove(self, trial: LiveTrial) -> None:
        if (cost := self.costs.pop(trial, None)) is not None:
            del self._ranked[bisect_left(self._ranked, cost)]
        self.passed.discard(trial)

    def admits(self, trial: LiveTrial) -> bool:
        places = max(math.ceil(self.share * len(self.costs)), _LEAST_PLACES)
        return bisect_left(self._ranked, self.costs[trial]) < places

    def queue(self, paused: list[LiveTrial], is_closed: bool) -> _Queue:
        """Trials in the top share are due, until one more than that share have passed. The best always is."""
        waiting = sorted((trial for trial in paused if trial in self.arrived), key=self.costs.__getitem__)
        # Rounding up at the end lets the best of even a small sweep finish.
        share = (math.ceil if is_closed else math.floor)(len(self.costs) * self.share)
        if not (waiting and share):
            return _Queue([], waiting, is_closed)
        # A search that learns keeps refilling the best share, which without a limit would cost ever more.
        places = share + 1 - len(self.passed) - (len(self.arrived) - len(waiting))
        costs = [self.costs[trial] for trial in waiting]
        in_share = sum(cost <= self._ranked[share - 1] for cost in costs)
        count = max(costs.count(self._ranked[0]), min(places, in_share))
        return _Queue(waiting[:count], waiting[count:], is_closed)


class Asha(Scheduler):
    def __init__(self, run: Run, given: EarlyTerminate | None = None) -> None:
        super().__init__(replace(run, can_pause=False) if given else run)
        powers = (run.first_rung * REDUCTION**power for power in range(run.length.bit_length()))
        self.rungs = given.rungs if given else [rung for rung in powers if rung < run.length]
        self.learns_rungs &= not given
        self._share = 1 / given.eta if given else None
        # Every trial that may still win, since a script's rungs are known only later.
        self._seen: dict[LiveTrial, None] = {}
        self._set_up_rungs()

    def _set_up_rungs(self) -> None:
        self._rungs = [_Rung(number, self._share or _LATER_SHARE) for number in self.rungs]
        if self._rungs[1:]:
            self._rungs[0].share = self._share or _FIRST_SHARE
        for trial in self._seen:
            self._record(trial)

    def rules(self) -> Rules:
        if self.learns_rungs:
            text = (
                "once a trial has run to its end, those that lag after a ninth or a third of that are stopped"
            )
            return Rules(text, times=None)
        rules = Rules(STOPS, times=self.rungs, shares=[rung.share for rung in self._rungs])
        if not self.run.can_pause:
            return rules
        text = "trials pause at {}, and go on once they rank among the best there"
        # Besides the trials that wait, one may be due to go on.
        return replace(rules, text=text, paused_per_rung=_WAITING_PER_RUNG + 1)

    def decide(self, trial: LiveTrial) -> Decision:
        if not self.run.can_pause:
            rung = [rung for rung in self._rungs if trial in rung.costs][-1]
            return Decision.CONTINUE if rung.admits(trial) else Decision.STOP
        is_due = any(trial in queue.due for queue in self._queues())
        return Decision.CONTINUE if is_due else Decision.PAUSE

    def next_trial(self) -> LiveTrial | None:
        self._stop_hopeless()
        due = [trial for queue in reversed(self._queues()) for trial in queue.due]
        return due[0] if due else super().next_trial()

    def on_result(self, trial: LiveTrial, is_last: bool) -> None:
        self._seen[trial] = None
        self._record(trial)

    def _record(self, trial: LiveTrial) -> None:
        for rung in (rung for rung in self._rungs if rung.number <= trial.reached):
            if trial not in rung.costs:
                evaluation = next(each for each in trial.evaluations if each.number >= rung.number)
                rung.add(trial, self.run.objective.cost(evaluation.objective))
            if not trial.is_baseline:
                rung.arrived.discard(trial)
                (rung.passed if trial.reached > rung.number else rung.arrived).add(trial)

    def on_end(self, trial: LiveTrial, status: Status) -> None:
        for rung in self._rungs:
            rung.arrived.discard(trial)
            # A trial that has gone wrong cannot win, so it must not keep another from its place.
            if status in ("diverged", "failed"):
                rung.remove(trial)
                self._seen.pop(trial, None)
        super().on_end(trial, status)
        if self.rungs != [rung.number for rung in self._rungs]:
            self._set_up_rungs()

    def reserves(self) -> list[LiveTrial]:
        return [trial for queue in self._queues() if queue.is_closed for trial in queue.behind]

    def _stop_hopeless(self) -> None:
        self._stop([trial for queue in self._queues() for trial in queue.behind[_WAITING_PER_RUNG:]])
        reserves = self.reserves()
        if self.trials.has_finalist or len(reserves) == len(self.trials.by_id):
            self._stop(reserves)

    def _stop(self, trials: list[LiveTrial]) -> None:
        for trial in trials:
            self.trials.stop(trial)
            self.on_end(trial, "stopped")

    def _queues(self) -> list[_Queue]:
        paused, queues, left_behind = self.trials.having("paused"), [], set[LiveTrial]()
        for rung in self._rungs if paused else []:
            is_closed = not self.trials.expects_more and all(
                trial in rung.costs or trial in left_behind for trial in reversed(self.trials.by_id.values())
            )
            queues.append(queue := rung.queue(paused, is_closed))
            if is_closed:
                left_behind.update(queue.behind)
        return queues
