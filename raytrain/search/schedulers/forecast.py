"""The default schedulers, which decide by the final scores that the model of the learning curves expects.

The model is the controller's `curve_model`. Whatever depends on it is decided in `review` and in
`choose_trial_to_run`, whose outcomes are stored, so a resume does not have to fit it again for each result.
"""

import math
from dataclasses import dataclass
from typing import Any

import scipy
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler

from raytrain.search.curve_model.model import CurveModel, Forecast
from raytrain.search.curve_model.proposals import log_improvement
from raytrain.search.schedulers.rules import EVALUATIONS, SECONDS, OwnScheduler, Rules

# Each holds checkpoints.
_MOST_PAUSED = 8
# A new trial is only worth what it adds to this share of the gain that the leader promises.
_RIVAL_SHARE = 0.5
# The chance to win that a trial needs to go on, and that which it needs once no new trial is to come.
_LEAST_CHANCE, _CLOSING_CHANCE = 0.05, 0.15
# This share of the trials passes the first rung in any case, so that the model learns of slow starters.
_SECOND_LOOKS = 0.4
# Where many trials are nearly as good, all would be finished. So the work after the first rung is held to a
# multiple of that before it, plus some trainings: at any time, and once no new trial is to come.
_LATER_WORK, _SPARE_TRAININGS, _CLOSING_TRAININGS = 2, 1, 1.75
_TIME_MARGIN = 1.25


def _score_to_beat(forecast: Forecast, running: list[Any]) -> float:
    expected = (forecast.finals[t.trial_id][0] for t in running if t.trial_id in forecast.finals)
    return min([forecast.best_seen, *expected])


def _chance(forecast: Forecast, trial: Any, to_beat: float) -> float:
    mean, deviation = forecast.finals[trial.trial_id]
    return float(scipy.special.ndtr((to_beat - mean) / deviation))


def _reached(trial: Any) -> int:
    return trial.last_result.get(EVALUATIONS, 0)


@dataclass(frozen=True)
class _Outlook:
    forecast: Forecast
    to_beat: float
    # Those that stay, best first, with the logarithm of their expected improvement for their cost.
    paused: dict[Any, float]
    running: list[Any]
    # What is left of the work that is allowed after the first rung. It may be negative.
    spare_trainings: float
    second_looks: int

    def with_chance(self, chance: float) -> list[Any]:
        return [trial for trial in self.paused if _chance(self.forecast, trial, self.to_beat) >= chance]

    def leader(self, chance: float) -> list[Any]:
        """The one with the best forecast among those, if there is any."""
        return sorted(self.with_chance(chance), key=lambda trial: self.forecast.finals[trial.trial_id])[:1]


class FreezeThaw(FIFOScheduler, OwnScheduler):
    """Trials pause at each rung. A free worker takes a paused or a new one, whichever has the higher expected
    improvement for its cost (after Swersky, Snoek and Adams 2014).
    """

    def __init__(self, rungs: list[int], length: int) -> None:
        super().__init__()
        self._rungs, self._length = rungs, length
        self._added, self._has_finalist = 0, False
        # Of the ended trials: their evaluations after the first rung, and how many have any.
        self._ended_work = self._ended_second_looks = 0

    def rules(self) -> Rules:
        text = "trials pause at {}, and go on if their forecast promises more than a new trial does"
        shares = [_SECOND_LOOKS] * len(self._rungs)
        return Rules(
            text, EVALUATIONS, self._rungs, shares, paused_per_rung=_MOST_PAUSED / (len(shares) or 1)
        )

    def next_decision(self, trial: Any) -> float:
        reached = math.inf if trial.is_baseline else _reached(trial)
        return next((rung for rung in self._rungs if rung > reached), math.inf)

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._added += not trial.is_baseline

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        return self.PAUSE if result[EVALUATIONS] in self._rungs and not trial.is_baseline else self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        self._has_finalist |= not trial.is_baseline
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        if self._rungs and not trial.is_baseline and _reached(trial) > self._rungs[0]:
            self._ended_work += _reached(trial) - self._rungs[0]
            self._ended_second_looks += 1

    on_trial_error = on_trial_remove

    def review(self, tune_controller: Any, trial: Any) -> bool:
        return trial.status == TuneTrial.PAUSED and self.choose_trial_to_run(tune_controller) is trial

    def reserves(self, tune_controller: Any) -> list[Any]:
        if not (outlook := self._outlook(tune_controller)):
            return []
        return [trial for trial in outlook.paused if trial not in self._closing(outlook)]

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """None asks for a new trial."""
        held = tune_controller.held_trials()
        if pending := [trial for trial in held if trial.status == TuneTrial.PENDING]:
            return pending[0]
        if not (outlook := self._outlook(tune_controller)):
            return None
        paused = [trial for trial in held if trial.trial_id in outlook.forecast.finals]
        if due := [trial for trial in paused if tune_controller.curve_model.must_go_on(trial.trial_id)]:
            chosen = due[0]
        elif tune_controller.expects_trials:
            chosen = self._instead_of_new(outlook, tune_controller.curve_model)
        else:
            chosen = next(iter(self._closing(outlook)), None)
        chosen = self._short_of_time(outlook, chosen, tune_controller.seconds_left()) or chosen
        is_over = not (chosen or outlook.running or tune_controller.expects_trials)
        for trial in held:
            if is_over or trial not in [*outlook.paused, *due]:
                tune_controller.stop_trial(trial)
        return chosen

    def _outlook(self, controller: Any) -> _Outlook | None:
        """None if no trial is paused."""
        paused = [trial for trial in controller.held_trials() if trial.status == TuneTrial.PAUSED]
        if not (paused and (forecast := controller.curve_model.forecast())):
            return None
        running = [trial for trial in controller.get_live_trials() if trial.status == TuneTrial.RUNNING]
        to_beat, first = _score_to_beat(forecast, running), self._rungs[0]
        worth = {
            trial: log_improvement(final[0], final[1], to_beat) - math.log(self._stretch(trial) / first)
            for trial in paused
            if (final := forecast.finals.get(trial.trial_id))
        }
        ranked = sorted(worth, key=worth.__getitem__, reverse=True)
        kept = sorted(ranked, key=lambda trial: trial.trial_id != forecast.record_holder)[:_MOST_PAUSED]
        # A running trial counts with the rung that it is heading for.
        ends = [
            *map(_reached, paused),
            *(_reached(t) + self._stretch(t) for t in running if not t.is_baseline),
        ]
        later = [end - first for end in ends if end > first]
        spare = _LATER_WORK * self._added * first - self._ended_work - sum(later)
        second_looks = self._ended_second_looks + len(later)
        return _Outlook(
            forecast,
            to_beat,
            {t: worth[t] for t in ranked if t in kept},
            running,
            spare / self._length,
            second_looks,
        )

    def _stretch(self, trial: Any) -> float:
        """The evaluations until its next rung, or its end."""
        return min(self.next_decision(trial), self._length) - _reached(trial)

    def _instead_of_new(self, outlook: _Outlook, model: CurveModel) -> Any:
        if model.is_opening:
            return None
        hopeful = outlook.with_chance(_LEAST_CHANCE)
        if hopeful and outlook.spare_trainings + _SPARE_TRAININGS >= 0:
            promised = min(outlook.to_beat, *(mean for mean, _ in outlook.forecast.finals.values()))
            to_beat = outlook.to_beat + _RIVAL_SHARE * (promised - outlook.to_beat)
            new = model.proposal()
            if not new or outlook.paused[hopeful[0]] > log_improvement(new.mean, new.deviation, to_beat):
                return hopeful[0]
        if outlook.second_looks < int(_SECOND_LOOKS * self._added):
            return next((trial for trial in outlook.paused if _reached(trial) == self._rungs[0]), None)
        return None

    def _closing(self, outlook: _Outlook) -> list[Any]:
        """The trials that go on once no new one is to come. One besides the baseline always finishes."""
        if outlook.spare_trainings + _CLOSING_TRAININGS >= 0 and (
            due := outlook.with_chance(_CLOSING_CHANCE)
        ):
            return due
        # It would win as it stands.
        if due := [trial for trial in outlook.paused if trial.trial_id == outlook.forecast.record_holder]:
            return due
        if any(not trial.is_baseline for trial in outlook.running):
            return []
        return outlook.leader(0.5 if self._has_finalist else 0)

    def _short_of_time(self, outlook: _Outlook, chosen: Any, seconds_left: float) -> Any:
        """The leader, if it could not finish within the time budget after `chosen` has had its turn."""
        for leader in outlook.leader(_CLOSING_CHANCE if self._has_finalist else 0):
            evaluations = (
                self._length - _reached(leader) + (self._stretch(chosen) if chosen else self._rungs[0])
            )
            if _TIME_MARGIN * evaluations * leader.last_result[SECONDS] / _reached(leader) >= seconds_left:
                return leader
        return None


class ForecastStopping(FIFOScheduler, OwnScheduler):
    """For trials that cannot pause. At each rung, one that is unlikely to win is stopped."""

    def __init__(self) -> None:
        super().__init__()
        # By trial id, the numbers of its last two evaluations.
        self._numbers: dict[str, tuple[int, int]] = {}

    def rules(self) -> Rules:
        text = "once a trial has run to its end, others stop at a ninth or a third of that if unlikely to win"
        return Rules(text, times=None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        self._numbers[trial.trial_id] = self._numbers.get(trial.trial_id, (0, 0))[1], result[EVALUATIONS]
        return self.CONTINUE

    def review(self, tune_controller: Any, trial: Any) -> bool:
        model, (before, now) = tune_controller.curve_model, self._numbers.get(trial.trial_id, (0, 0))
        is_at_rung = any(before < rung <= now for rung in model.rungs)
        if is_at_rung and not (trial.is_baseline or model.is_opening) and (forecast := model.forecast()):
            others = [other for other in tune_controller.get_live_trials() if other is not trial]
            is_unlikely = _chance(forecast, trial, _score_to_beat(forecast, others)) < _LEAST_CHANCE
            if is_unlikely and not model.must_go_on(trial.trial_id):
                tune_controller.stop_trial(trial)
        return False
