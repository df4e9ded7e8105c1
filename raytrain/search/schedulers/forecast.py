"""The default scheduler, which decides by the final scores that the model of the learning curves expects."""

import math
from dataclasses import dataclass

import scipy

from raytrain.search.curve_model.model import Forecast
from raytrain.search.curve_model.proposals import log_improvement
from raytrain.search.schedulers.base import Decision, LiveTrial, Run, Scheduler
from raytrain.search.schedulers.rules import Rules
from raytrain.state.trial import Status

# Each paused trial holds checkpoints.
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


def _score_to_beat(forecast: Forecast, rivals: list[LiveTrial]) -> float:
    expected = (forecast.finals[trial.id][0] for trial in rivals if trial.id in forecast.finals)
    return min([forecast.best_seen, *expected])


def _chance(forecast: Forecast, trial: LiveTrial, to_beat: float) -> float:
    mean, deviation = forecast.finals[trial.id]
    return float(scipy.special.ndtr((to_beat - mean) / deviation))


@dataclass(frozen=True)
class _Outlook:
    forecast: Forecast
    to_beat: float
    # The paused trials that stay, best first, with the log of their expected improvement for their cost.
    paused: dict[LiveTrial, float]
    running: list[LiveTrial]
    # So much is left of the work that is allowed after the first rung. It may be negative.
    spare_trainings: float
    second_looks: int

    def with_chance(self, chance: float) -> list[LiveTrial]:
        return [trial for trial in self.paused if _chance(self.forecast, trial, self.to_beat) >= chance]

    def leader(self, chance: float) -> list[LiveTrial]:
        """Of the paused trials with this chance, the one with the best forecast, if there is any."""
        return sorted(self.with_chance(chance), key=lambda trial: self.forecast.finals[trial.id])[:1]


class ForecastScheduler(Scheduler):
    """A free worker takes a paused or a new trial, whichever has the higher expected improvement for its cost
    (after Swersky, Snoek and Adams 2014). A trial that cannot pause is stopped if it is unlikely to win.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.model
        self._model, self._added = run.model, 0
        # These count the ended trials' evaluations after the first rung, and the ended trials that have any.
        self._ended_work = self._ended_second_looks = 0

    def rules(self) -> Rules:
        if not self.run.can_pause:
            text = "once a trial is complete, others stop at a ninth or a third of that if unlikely to win"
            return Rules(text, times=None)
        text = "trials pause at {}, and go on if their forecast promises more than a new trial does"
        shares = [_SECOND_LOOKS] * len(self.rungs)
        return Rules(text, times=self.rungs, shares=shares, paused_per_rung=_MOST_PAUSED / (len(shares) or 1))

    def decide(self, trial: LiveTrial) -> Decision:
        if self.run.can_pause:
            return Decision.CONTINUE if self.next_trial() is trial else Decision.PAUSE
        if self._model.is_opening or not (forecast := self._model.forecast()):
            return Decision.CONTINUE
        to_beat = _score_to_beat(
            forecast, [other for other in self.trials.by_id.values() if other is not trial]
        )
        has_chance = _chance(forecast, trial, to_beat) >= _LEAST_CHANCE
        return Decision.CONTINUE if has_chance or self._model.must_go_on(trial.id) else Decision.STOP

    def next_trial(self) -> LiveTrial | None:
        if (ready := super().next_trial()) or not (outlook := self._outlook()):
            return ready
        paused = self.trials.having("paused")
        if due := [t for t in paused if t.id in outlook.forecast.finals and self._model.must_go_on(t.id)]:
            chosen: LiveTrial | None = due[0]
        elif self.trials.expects_more:
            chosen = self._instead_of_new(outlook)
        else:
            chosen = next(iter(self._closing(outlook)), None)
        chosen = self._short_of_time(outlook, chosen) or chosen
        is_over = not (chosen or outlook.running or self.trials.expects_more)
        for trial in paused:
            if is_over or trial not in [*outlook.paused, *due]:
                self.trials.stop(trial)
        return chosen

    def on_add(self, trial: LiveTrial) -> None:
        self._added += not trial.is_baseline

    def on_end(self, trial: LiveTrial, status: Status) -> None:
        super().on_end(trial, status)
        if self.rungs and not trial.is_baseline and trial.reached > self.rungs[0]:
            self._ended_work += trial.reached - self.rungs[0]
            self._ended_second_looks += 1

    def reserves(self) -> list[LiveTrial]:
        outlook = self._outlook()
        return [trial for trial in outlook.paused if trial not in self._closing(outlook)] if outlook else []

    def _outlook(self) -> _Outlook | None:
        """None if no trial is paused."""
        paused = self.trials.having("paused")
        if not (paused and (forecast := self._model.forecast())):
            return None
        running = self.trials.having("running")
        to_beat, first = _score_to_beat(forecast, running), self.rungs[0]
        worth = {
            trial: log_improvement(final[0], final[1], to_beat)
            - math.log(self._until_decision(trial) / first)
            for trial in paused
            if (final := forecast.finals.get(trial.id))
        }
        ranked = sorted(worth, key=worth.__getitem__, reverse=True)
        staying = sorted(ranked, key=lambda trial: trial.id != forecast.record_holder)[:_MOST_PAUSED]
        # A running trial counts with the rung that it is heading for.
        ends: list[float] = [trial.reached for trial in paused]
        ends += [trial.reached + self._until_decision(trial) for trial in running if not trial.is_baseline]
        later = [end - first for end in ends if end > first]
        spare_trainings = (_LATER_WORK * self._added * first - self._ended_work - sum(later)) / self.length
        worth = {trial: worth[trial] for trial in ranked if trial in staying}
        return _Outlook(
            forecast, to_beat, worth, running, spare_trainings, self._ended_second_looks + len(later)
        )

    def _until_decision(self, trial: LiveTrial) -> float:
        """The evaluations until the trial's next rung, or its end."""
        return min(self.next_decision(trial), self.length) - trial.reached

    def _instead_of_new(self, outlook: _Outlook) -> LiveTrial | None:
        if self._model.is_opening:
            return None
        hopeful = outlook.with_chance(_LEAST_CHANCE)
        if hopeful and outlook.spare_trainings + _SPARE_TRAININGS >= 0:
            promised = min(outlook.to_beat, *(mean for mean, _ in outlook.forecast.finals.values()))
            to_beat = outlook.to_beat + _RIVAL_SHARE * (promised - outlook.to_beat)
            new = self._model.proposal()
            if not new or outlook.paused[hopeful[0]] > log_improvement(new.mean, new.deviation, to_beat):
                return hopeful[0]
        if outlook.second_looks < int(_SECOND_LOOKS * self._added):
            return next((trial for trial in outlook.paused if trial.reached == self.rungs[0]), None)
        return None

    def _closing(self, outlook: _Outlook) -> list[LiveTrial]:
        """The trials that go on once no new one is to come. One besides the baseline always finishes."""
        has_work_left = outlook.spare_trainings + _CLOSING_TRAININGS >= 0
        if has_work_left and (due := outlook.with_chance(_CLOSING_CHANCE)):
            return due
        # A paused trial that holds the best score is finished, since it would otherwise win half trained.
        if due := [trial for trial in outlook.paused if trial.id == outlook.forecast.record_holder]:
            return due
        if any(not trial.is_baseline for trial in outlook.running):
            return []
        return outlook.leader(0.5 if self.trials.has_finalist else 0)

    def _short_of_time(self, outlook: _Outlook, chosen: LiveTrial | None) -> LiveTrial | None:
        """The leader, if it could not finish within the time budget after `chosen` has had its turn."""
        for leader in outlook.leader(_CLOSING_CHANCE if self.trials.has_finalist else 0):
            turn = self._until_decision(chosen) if chosen else self.rungs[0]
            seconds_each = leader.evaluations[-1].seconds / leader.reached
            if (
                _TIME_MARGIN * (turn + self.length - leader.reached) * seconds_each
                >= self.trials.seconds_left()
            ):
                return leader
        return None
