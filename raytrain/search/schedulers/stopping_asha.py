"""Successive halving for trials that cannot pause, and whose length is not known beforehand."""

import math
from bisect import bisect_left
from typing import Any

from ray.tune.schedulers import FIFOScheduler

from raytrain.search.schedulers.promotion_asha import FIRST_SHARE, LATER_SHARE
from raytrain.search.schedulers.rules import EVALUATIONS, OwnScheduler, Rules

# Of few trials, a share says little.
_LEAST_PLACES = 2


class StoppingASHA(FIFOScheduler, OwnScheduler):
    """The longest trial to complete shows how long a run is, and so where the rungs lie.

    Until one has, none is stopped: a first report may come after a third of the run, or after a millionth.
    """

    def __init__(self) -> None:
        super().__init__()
        self._sign = 1
        self._length, self._rungs = 0, list[int]()
        # By trial id: the numbers of its evaluations, and its lowest cost up to each.
        self._curves: dict[str, tuple[list[int], list[float]]] = {}
        self._passed: dict[str, int] = {}

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._sign = -1 if mode == "max" else 1
        return super().set_search_properties(metric, mode, **spec)

    def rules(self) -> Rules:
        text = "once a trial has run to its end, those that lag after a ninth or a third of that are stopped"
        return Rules(text, times=None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        name, number = trial.trial_id, result[EVALUATIONS]
        # Evaluation 0 may be of an untrained model.
        if not number:
            return self.CONTINUE
        numbers, costs = self._curves.setdefault(name, ([], []))
        numbers.append(number)
        costs.append(min([self._sign * result["objective"], *costs[-1:]]))
        rungs = self._rungs
        rung = max((rung for rung in rungs if rung <= number), default=0)
        if trial.is_baseline or rung <= self._passed.get(name, 0):
            return self.CONTINUE
        self._passed[name] = rung
        reached = {other: c[bisect_left(n, rung)] for other, (n, c) in self._curves.items() if n[-1] >= rung}
        share = LATER_SHARE if rung == rungs[-1] else FIRST_SHARE
        better = sum(cost < reached[name] for cost in reached.values())
        return self.STOP if better >= max(math.ceil(share * len(reached)), _LEAST_PLACES) else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._length = length = max(result.get(EVALUATIONS, 0), self._length)
        self._rungs = sorted({max(round(length / part), 1) for part in (9, 3)} - {length}) if length else []

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        # It cannot win, so it must not keep another from its place.
        self._curves.pop(trial.trial_id, None)
