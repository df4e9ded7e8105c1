"""ASHA with promotion (Li et al. 2020): a trial waits at each rung until it ranks high enough to go on.

Tune's `ASHAScheduler` decides once, on arrival. Its first trials have few rivals, and run far however bad.
The shares, the limit on places and the limit on waiting trials are ours, set by `benchmarks/search.py`.
"""

import math
from bisect import bisect_left, insort
from typing import Any, NamedTuple

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler

from raytrain.search.schedulers.rules import EVALUATIONS, OwnScheduler, Rules

# A high rate often starts slowly, and a second look at it is cheap. Finishing a trial is not.
FIRST_SHARE, LATER_SHARE = 1 / 2, 1 / 3
# Each holds checkpoints, and those further back are hardly ever promoted.
_WAITING_PER_RUNG = 2


class _Queue(NamedTuple):
    """The trials that wait at a rung, best first."""

    due: list[Any]
    behind: list[Any]
    # No further trial will come here, unless one that is ahead goes wrong.
    is_closed: bool


class _Rung:
    """The trials that have come to one evaluation. Its work per call does not grow with their number."""

    def __init__(self, number: int, share: float) -> None:
        self._number, self.share = number, share
        # By trial id, and in rising order. Lower is better.
        self.costs: dict[str, float] = {}
        self._ranked: list[float] = []
        self._waiting: set[Any] = set()
        self._passed: set[Any] = set()

    def add(self, trial: Any, cost: float) -> None:
        self.remove(trial)
        self.costs[trial.trial_id] = cost
        insort(self._ranked, cost)
        if not trial.is_baseline:
            self._waiting.add(trial)

    def remove(self, trial: Any) -> None:
        if (cost := self.costs.pop(trial.trial_id, None)) is not None:
            del self._ranked[bisect_left(self._ranked, cost)]
        self._waiting.discard(trial)
        self._passed.discard(trial)

    def queue(self, is_closed: bool) -> _Queue:
        # A scheduler is not told when a trial is started, so it looks.
        for trial in list(self._waiting):
            if trial.status == TuneTrial.RUNNING or trial.last_result[EVALUATIONS] > self._number:
                self._passed.add(trial)
            if trial in self._passed or trial.status != TuneTrial.PAUSED:
                self._waiting.remove(trial)
        waiting = sorted(self._waiting, key=lambda trial: (self.costs[trial.trial_id], trial.number))
        count = self._due_count([self.costs[trial.trial_id] for trial in waiting], is_closed)
        return _Queue(waiting[:count], waiting[count:], is_closed)

    def _due_count(self, waiting: list[float], is_closed: bool) -> int:
        """How many of `waiting` are promoted: those in the rung's top share, until one more than that share
        have passed the rung. The best so far is always promoted.
        """
        # Rounding up at the end lets the best of even a small sweep finish.
        share = (math.ceil if is_closed else math.floor)(len(self.costs) * self.share)
        if not (waiting and share):
            return 0
        # A search that learns keeps refilling the best share, which without a limit would cost ever more.
        places = share + 1 - len(self._passed)
        in_share = sum(cost <= self._ranked[share - 1] for cost in waiting)
        return max(waiting.count(self._ranked[0]), min(places, in_share))


class PromotionASHA(FIFOScheduler, OwnScheduler):
    """Its rungs count evaluations. `TuneAdapter` tells it which trial is the baseline."""

    def __init__(self, rungs: list[int]) -> None:
        super().__init__()
        self._sign = 1
        self._rungs = {number: _Rung(number, LATER_SHARE) for number in rungs}
        if len(rungs) > 1:
            self._rungs[rungs[0]].share = FIRST_SHARE
        self._has_finalist = False

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._sign = -1 if mode == "max" else 1
        return super().set_search_properties(metric, mode, **spec)

    def rules(self) -> Rules:
        text = "trials pause at {}, and go on once they rank among the best there"
        times, shares = list(self._rungs), [rung.share for rung in self._rungs.values()]
        # Besides those that wait, one may be due to go on.
        return Rules(text, EVALUATIONS, times, shares, paused_per_rung=_WAITING_PER_RUNG + 1)

    def next_decision(self, trial: Any) -> float:
        reached = math.inf if trial.is_baseline else trial.last_result.get(EVALUATIONS, 0)
        return next((number for number in self._rungs if number > reached), math.inf)

    def on_no_more_trials(self, tune_controller: Any) -> None:
        self._stop_hopeless(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if (rung := result[EVALUATIONS]) not in self._rungs:
            return self.CONTINUE
        self._rungs[rung].add(trial, self._sign * result["objective"])
        # It joins the queue like any other. If it is due at once, it keeps its worker.
        tune_controller.pause_trial(trial)
        if trial.is_baseline or trial in self._queues(tune_controller)[rung].due:
            tune_controller.start(trial.trial_id)
        self._stop_hopeless(tune_controller)
        return self.NOOP

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._has_finalist |= not trial.is_baseline
        self._stop_hopeless(tune_controller)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        # It cannot win, so it must not keep another from its place.
        for rung in self._rungs.values():
            rung.remove(trial)
        self._stop_hopeless(tune_controller)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        due = [trial for queue in reversed(self._queues(tune_controller).values()) for trial in queue.due]
        new = [trial for trial in tune_controller.held_trials() if trial.status == TuneTrial.PENDING]
        return next(iter(due + new), None)

    def reserves(self, controller: Any) -> list[Any]:
        queues = self._queues(controller).values()
        return [trial for queue in queues if queue.is_closed for trial in queue.behind]

    def _stop_hopeless(self, controller: Any) -> None:
        for queue in self._queues(controller).values():
            for trial in queue.behind[_WAITING_PER_RUNG:]:
                controller.stop_trial(trial)
        reserves = self.reserves(controller)
        if self._has_finalist or len(reserves) == len(controller.get_live_trials()):
            for trial in reserves:
                controller.stop_trial(trial)

    def _queues(self, controller: Any) -> dict[int, _Queue]:
        queues: dict[int, _Queue] = {}
        left_behind: set[Any] = set()
        for number, rung in self._rungs.items():
            is_closed = not controller.expects_trials and all(
                trial.trial_id in rung.costs or trial in left_behind
                for trial in reversed(controller.get_live_trials())
            )
            queues[number] = rung.queue(is_closed)
            if is_closed:
                left_behind.update(queues[number].behind)
        return queues
