"""ASHA with promotion (Li et al. 2020): a trial waits at each rung until it ranks high enough to go on.

Tune's `ASHAScheduler` decides once, on arrival. Its first trials have few rivals, and run far however bad.
The shares, the limit on places and the limit on waiting trials are ours, set by `benchmarks/search.py`.
"""

import math
from typing import Any, NamedTuple

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler

from raytrain.search.schedulers.rules import EVALUATIONS, Rules

# A high rate often starts slowly, and a second look at it is cheap. Finishing a trial is not.
_FIRST_SHARE, _LATER_SHARE = 1 / 2, 1 / 3
# Each holds checkpoints, and those further back are hardly ever promoted.
_WAITING_PER_RUNG = 2


class _Queue(NamedTuple):
    """The trials that wait at a rung, best first."""

    due: list[Any]
    behind: list[Any]
    # No further trial will come here, unless one that is ahead goes wrong.
    is_closed: bool


class PromotionASHA(FIFOScheduler):
    """An `OwnScheduler`, with rungs in evaluations. `TuneAdapter` tells it which trial is the baseline."""

    def __init__(self, rungs: list[int]) -> None:
        super().__init__()
        self._sign = 1
        self._shares = dict.fromkeys(rungs, _LATER_SHARE)
        if len(rungs) > 1:
            self._shares[rungs[0]] = _FIRST_SHARE
        # Per rung, the cost of each trial that has come there. Lower is better.
        self._costs: dict[int, dict[str, float]] = {rung: {} for rung in rungs}
        self._has_finalist = False

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._sign = -1 if mode == "max" else 1
        return super().set_search_properties(metric, mode, **spec)

    def rules(self) -> Rules:
        text = "trials pause at {}, and go on once they rank among the best there"
        times, shares = list(self._shares), list(self._shares.values())
        # Besides those that wait, one may be due to go on.
        return Rules(text, EVALUATIONS, times, shares, paused_per_rung=_WAITING_PER_RUNG + 1)

    def on_no_more_trials(self, tune_controller: Any) -> None:
        self._stop_hopeless(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if (rung := result[EVALUATIONS]) not in self._costs:
            return self.CONTINUE
        self._costs[rung][trial.trial_id] = self._sign * result["objective"]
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
        for costs in self._costs.values():
            costs.pop(trial.trial_id, None)
        self._stop_hopeless(tune_controller)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        due = [trial for queue in reversed(self._queues(tune_controller).values()) for trial in queue.due]
        new = [trial for trial in tune_controller.get_live_trials() if trial.status == TuneTrial.PENDING]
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
        under_way = controller.get_live_trials()
        for rung, costs in self._costs.items():
            is_closed = not controller.expects_trials and all(trial.trial_id in costs for trial in under_way)
            waiting = [trial for trial in under_way if self._waits_at(trial, rung)]
            waiting.sort(key=lambda trial: costs[trial.trial_id])
            count = self._due_count(controller, rung, waiting, is_closed)
            queues[rung] = _Queue(waiting[:count], waiting[count:], is_closed)
            if is_closed:
                under_way = [trial for trial in under_way if trial not in waiting[count:]]
        return queues

    def _due_count(self, controller: Any, rung: int, waiting: list[Any], is_closed: bool) -> int:
        """How many of `waiting` are promoted: those in the rung's top share, until one more than that share
        have passed the rung. The best so far is always promoted.
        """
        costs = self._costs[rung]
        # Rounding up at the end lets the best of even a small sweep finish.
        share = (math.ceil if is_closed else math.floor)(len(costs) * self._shares[rung])
        if not (waiting and share):
            return 0
        ranked, own = sorted(costs.values()), [costs[trial.trial_id] for trial in waiting]
        # A search that learns keeps refilling the best share, which without a limit would cost ever more.
        places = share + 1 - sum(self._has_passed(trial, rung) for trial in controller.get_trials())
        return max(own.count(ranked[0]), min(places, sum(cost <= ranked[share - 1] for cost in own)))

    def _waits_at(self, trial: Any, rung: int) -> bool:
        return trial.status == TuneTrial.PAUSED and trial.last_result[EVALUATIONS] == rung

    def _has_passed(self, trial: Any, rung: int) -> bool:
        if trial.is_baseline or trial.trial_id not in self._costs[rung]:
            return False
        return trial.status == TuneTrial.RUNNING or trial.last_result[EVALUATIONS] > rung
