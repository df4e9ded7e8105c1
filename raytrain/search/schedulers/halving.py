"""ASHA as published (Li et al. 2020): a trial waits at each rung until it ranks high enough to go on.

Tune's `ASHAScheduler` decides once, on arrival. Its first trials have few rivals, and run far however bad.
"""

import math
from typing import Any

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import TrialScheduler

# A high rate often starts slowly, and a second look at it is cheap. Finishing a trial is not.
_FIRST_SHARE, _LATER_SHARE = 1 / 2, 1 / 3
# Each holds checkpoints, and those further back are hardly ever promoted.
WAITING_PER_RUNG = 2


class Halving(TrialScheduler):
    """Needs `TuneAdapter`, which knows the baseline, and whether more trials are coming."""

    def __init__(self, time_attr: str, rungs: list[int]) -> None:
        super().__init__()
        self._time_attr, self._sign = time_attr, 1
        self.shares = dict.fromkeys(rungs, _LATER_SHARE)
        if len(rungs) > 1:
            self.shares[rungs[0]] = _FIRST_SHARE
        # Per rung, the cost of each trial that has come there. Lower is better.
        self._costs: dict[int, dict[str, float]] = {rung: {} for rung in rungs}

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._sign = -1 if mode == "max" else 1
        return super().set_search_properties(metric, mode, **spec)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        return

    def on_no_more_trials(self, tune_controller: Any) -> None:
        self._stop_hopeless(tune_controller)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if (rung := result[self._time_attr]) not in self._costs:
            return self.CONTINUE
        self._costs[rung][trial.trial_id] = self._sign * result["objective"]
        tune_controller.pause_trial(trial)
        if trial.is_baseline or trial in self._queue(tune_controller, rung)[0]:
            tune_controller.start(trial.trial_id)
        self._stop_hopeless(tune_controller)
        return self.NOOP

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._stop_hopeless(tune_controller)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        # It cannot win, so it must not keep another from its place.
        for costs in self._costs.values():
            costs.pop(trial.trial_id, None)
        self._stop_hopeless(tune_controller)

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        return

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        for rung in reversed(self._costs):
            if due := self._queue(tune_controller, rung)[0]:
                return due[0]
        return next((t for t in tune_controller.get_live_trials() if t.status == TuneTrial.PENDING), None)

    def _stop_hopeless(self, controller: Any) -> None:
        for rung in self._costs:
            behind = self._queue(controller, rung)[1]
            for trial in behind[0 if self._is_closed(controller, rung) else WAITING_PER_RUNG :]:
                controller.stop_trial(trial)

    def _queue(self, controller: Any, rung: int) -> tuple[list[Any], list[Any]]:
        """The trials that wait at a rung, best first: those that may go on, and the rest."""
        costs = self._costs[rung]
        waiting = [t for t in controller.get_live_trials() if self._waits_at(t, rung)]
        waiting.sort(key=lambda trial: costs[trial.trial_id])
        # Rounding up at the end lets the best of even a small sweep finish.
        rounded = math.ceil if self._is_closed(controller, rung) else math.floor
        best = sorted(costs.values())[: rounded(len(costs) * self.shares[rung])]
        if not (waiting and best):
            return [], waiting
        # A search that learns keeps refilling the best share, so places are limited. A leader needs none.
        places = len(best) + 1 - sum(self._has_passed(t, rung) for t in controller.get_trials())
        count = sum(
            costs[trial.trial_id] <= (best[-1] if number < places else best[0])
            for number, trial in enumerate(waiting)
        )
        return waiting[:count], waiting[count:]

    def _waits_at(self, trial: Any, rung: int) -> bool:
        return trial.status == TuneTrial.PAUSED and trial.last_result[self._time_attr] == rung

    def _has_passed(self, trial: Any, rung: int) -> bool:
        if trial.is_baseline or trial.trial_id not in self._costs[rung]:
            return False
        return trial.status == TuneTrial.RUNNING or trial.last_result[self._time_attr] > rung

    def _is_closed(self, controller: Any, rung: int) -> bool:
        """Whether no further trial can come to this rung."""
        have_come = (trial.trial_id in self._costs[rung] for trial in controller.get_live_trials())
        return not controller.expects_trials and all(have_come)
