"""The default scheduler, which decides by the final scores that the model of the learning curves expects."""

import math
from collections import Counter
from dataclasses import dataclass

import scipy

from raytrain.search.curve_model.model import Forecast
from raytrain.search.curve_model.proposals import log_improvement
from raytrain.search.schedulers.base import Decision, LiveTrial, Run, Scheduler
from raytrain.search.schedulers.rules import Rules
from raytrain.state.trial import Status

# Each paused trial holds checkpoints.
_MOST_PAUSED = 8
# A trial whose length is a guess stays in any case. If more of them wait, one is finished to show its length.
_MOST_UNSURE = 16
# A new trial is only worth what it adds to this share of the gain that the leader promises.
_RIVAL_SHARE = 0.5
# The chance to win that a trial needs to go on, and that which it needs once no new trial is to come.
_LEAST_CHANCE, _CLOSING_CHANCE = 0.05, 0.15
# A proxy's best values run to the end while they have this chance.
_PROXY_CHANCE = 0.3
# A share of the trials passes each rung in any case, so that the model learns of slow starters. It grows with
# the rate at which trials change places after that rung, from the least share to all trials.
_LEAST_LOOKS, _HARMLESS_RATE, _CHANCE_RATE = 0.05, 0.08, 0.41
# These second looks go to the trials that lead if each ends this many deviations better than forecast.
_OPTIMISM = 3
# Where continuing means starting again, they wait for an arrival among so many best, unless overdue.
_BEST_ARRIVALS = 2
# The dry run expects this share of the trials to pass a rung.
_USUAL_SHARE = 0.4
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
    # The paused trials whose lengths are guesses, best first.
    unsure: list[LiveTrial]
    running: list[LiveTrial]
    at_hand: LiveTrial | None
    # So much is left of the work that is allowed after the first rung. It may be negative.
    spare_trainings: float
    # By the index of each rung, the trials that have come to it, and those that have gone on.
    arrived: Counter[int]
    passed: Counter[int]

    def with_chance(self, chance: float) -> list[LiveTrial]:
        return [trial for trial in self.paused if _chance(self.forecast, trial, self.to_beat) >= chance]

    def leaders(self, chance: float) -> list[LiveTrial]:
        """The paused trials with this chance, by their forecasts."""
        return sorted(self.with_chance(chance), key=lambda trial: self.forecast.finals[trial.id])


class ForecastScheduler(Scheduler):
    """A free worker takes a paused or a new trial, whichever has the higher expected improvement for its cost
    (after Swersky, Snoek and Adams 2014). Costs count trainings, so a longer run is not held back.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.model
        self._model, self._added = run.model, 0
        # These count the ended trials' work after the first rung, and those trials at each rung.
        self._ended_work, self._arrived, self._passed = 0.0, Counter[int](), Counter[int]()

    def rules(self) -> Rules:
        text = "trials pause at {}, and go on if their forecast promises more than a new trial does"
        shares = [_USUAL_SHARE] * len(self.rungs or [])
        return Rules(text, times=self.rungs, shares=shares, paused_per_rung=_MOST_PAUSED / (len(shares) or 1))

    def rungs_of(self, trial: LiveTrial) -> list[int]:
        """A trial pauses on a guess of its length too, since a pause can be undone."""
        return self.lengths[trial.id].rungs

    def decide(self, trial: LiveTrial) -> Decision:
        return Decision.CONTINUE if self._choose(at_hand=trial) is trial else Decision.PAUSE

    def next_trial(self) -> LiveTrial | None:
        return self._choose(at_hand=None)

    def _choose(self, at_hand: LiveTrial | None) -> LiveTrial | None:
        """The trial at hand has just come to a rung, and can run on without a pause."""
        paused = self.trials.having("paused")
        # A trial's first rung moves beyond it if its run turns out to be longer.
        unjudged = [trial for trial in paused if self._later_work(trial, trial.reached) < 0]
        waiting = super().next_trial() or next(iter(unjudged), None)
        if waiting or not (outlook := self._outlook(at_hand)):
            return waiting
        due = [t for t in paused if t.id in outlook.forecast.finals and self._model.must_go_on(t.id)]
        due += self._worth_finishing(outlook)
        if due:
            wanted = due
        elif self.trials.expects_more:
            wanted = self._to_learn_length(outlook, _MOST_UNSURE) or self._instead_of_new(outlook)
        else:
            wanted = self._closing(outlook) or self._to_learn_length(outlook, 0)
        saves_a_start = at_hand and at_hand in wanted and self._overhead(at_hand, None)
        chosen = at_hand if saves_a_start else next(iter(wanted), None)
        chosen = self._short_of_time(outlook, chosen) or chosen
        is_over = not (chosen or outlook.running or self.trials.expects_more)
        for trial in paused:
            if is_over or trial not in [*outlook.paused, *outlook.unsure, *due, chosen]:
                self.trials.stop(trial)
        return chosen

    def on_add(self, trial: LiveTrial) -> None:
        self._added += not trial.is_baseline

    def on_end(self, trial: LiveTrial, status: Status) -> None:
        super().on_end(trial, status)
        if not trial.is_baseline:
            self._ended_work += max(self._later_work(trial, trial.reached), 0)
        if status in ("stopped", "completed"):
            self._count(trial, status == "completed", self._arrived, self._passed)

    def _count(self, trial: LiveTrial, goes_on: bool, arrived: Counter[int], passed: Counter[int]) -> None:
        """A script may skip numbers, so a trial at a rung may be past its number."""
        for index, rung in enumerate([] if trial.is_baseline else self.rungs_of(trial)):
            arrived[index] += trial.reached >= rung
            passed[index] += trial.reached >= rung and (goes_on or not trial.has_just_reached(rung))

    def reserves(self) -> list[LiveTrial]:
        if not (outlook := self._outlook(None)):
            return []
        return [trial for trial in outlook.paused if trial not in self._closing(outlook) + outlook.unsure]

    def _later_work(self, trial: LiveTrial, number: int) -> float:
        """The share of its run from the first rung to that evaluation. Negative if it has no rung by then."""
        length = self.lengths[trial.id]
        return (number - length.rungs[0]) / length.evaluations if length.rungs else -1

    def _next_halt(self, trial: LiveTrial) -> int:
        """The number of the evaluation at its next rung, or at its end."""
        length = self.lengths[trial.id]
        end = max(length.evaluations, trial.reached + 1)
        return next((rung for rung in length.rungs if rung > trial.reached), end)

    def _overhead(self, trial: LiveTrial, at_hand: LiveTrial | None) -> float:
        """The evaluations' worth of time that it takes to bring a trial back to where it is."""
        return 0 if trial is at_hand else self.start_up() + (0 if self.run.keeps_progress else trial.reached)

    def _turn(self, trial: LiveTrial, at_hand: LiveTrial | None) -> float:
        """What its next turn costs, in evaluations. A trial that would start again seldom pauses twice."""
        end = max(self.lengths[trial.id].evaluations, self._next_halt(trial))
        until = self._next_halt(trial) if self.run.keeps_progress else end
        return self._overhead(trial, at_hand) + until - trial.reached

    def _new_turn(self, like: LiveTrial) -> float:
        """What a new trial of the same length costs until its first rung, in evaluations."""
        return self.start_up() + self.rungs_of(like)[0]

    def _outlook(self, at_hand: LiveTrial | None) -> _Outlook | None:
        """None if no trial is paused."""
        paused = [trial for trial in self.trials.having("paused") if self.rungs_of(trial)]
        if not (paused and (forecast := self._model.forecast())):
            return None
        running = self.trials.having("running")
        to_beat = _score_to_beat(forecast, running)
        worth = {
            trial: log_improvement(final[0], final[1], to_beat)
            - math.log(self._turn(trial, at_hand) / self._new_turn(trial))
            for trial in paused
            if (final := forecast.finals.get(trial.id))
        }
        ranked = sorted(worth, key=worth.__getitem__, reverse=True)
        staying = sorted(ranked, key=lambda trial: trial.id != forecast.record_holder)[:_MOST_PAUSED]
        unsure = [t for t in dict.fromkeys(ranked + paused) if not self.lengths[t.id].is_sure]
        # A running trial counts with the rung that it is heading for.
        later = [self._later_work(trial, trial.reached) for trial in paused]
        later += [self._later_work(t, self._next_halt(t)) for t in running if not t.is_baseline]
        later = [work for work in later if work > 0]
        first_share = -self._later_work(paused[-1], 0)
        spare_trainings = round(_LATER_WORK * self._added * first_share - self._ended_work - sum(later), 9)
        worth = {trial: worth[trial] for trial in ranked if trial in staying}
        arrived, passed = self._arrived.copy(), self._passed.copy()
        for trial in paused + running:
            self._count(trial, trial.status == "running", arrived, passed)
        return _Outlook(forecast, to_beat, worth, unsure, running, at_hand, spare_trainings, arrived, passed)

    def _worth_finishing(self, outlook: _Outlook) -> list[LiveTrial]:
        """Past the first rung, a pause would lose too much, so a trial runs on while it may win."""
        hopeful = [] if self.run.keeps_progress else outlook.with_chance(_LEAST_CHANCE)
        return [trial for trial in hopeful if trial is outlook.at_hand and not self._is_at_first_rung(trial)]

    def _is_at_first_rung(self, trial: LiveTrial) -> bool:
        return trial.has_just_reached(self.rungs_of(trial)[0])

    def _to_learn_length(self, outlook: _Outlook, most_waiting: int) -> list[LiveTrial]:
        """Once too many trials wait whose lengths are guesses, the best of them runs to its end."""
        under_way = (trial for trial in outlook.running if self._later_work(trial, trial.reached) >= 0)
        if len(outlook.unsure) <= most_waiting or not all(self.lengths[t.id].is_sure for t in under_way):
            return []
        halfway = [t for t in outlook.unsure if t is outlook.at_hand and not self._is_at_first_rung(t)]
        return halfway or outlook.unsure[:1]

    def _instead_of_new(self, outlook: _Outlook) -> list[LiveTrial]:
        if self._model.is_opening:
            return []
        hopeful = outlook.with_chance(_LEAST_CHANCE)
        first = self._model.first_trial if self._model.has_proxy else None
        due = [trial for trial in outlook.with_chance(_PROXY_CHANCE) if trial.id == first]
        if due := due or self._second_look(outlook):
            return due
        if hopeful and outlook.spare_trainings + _SPARE_TRAININGS >= 0:
            promised = min(outlook.to_beat, *(mean for mean, _ in outlook.forecast.finals.values()))
            to_beat = outlook.to_beat + _RIVAL_SHARE * (promised - outlook.to_beat)
            new = self._model.proposal()
            if not new or outlook.paused[hopeful[0]] > log_improvement(new.mean, new.deviation, to_beat):
                return hopeful[:1]
        return []

    def _second_look(self, outlook: _Outlook) -> list[LiveTrial]:
        """The later rungs come first, since only a completed trial shows what an early score was worth."""
        finals = outlook.forecast.finals
        hoped = sorted(outlook.paused, key=lambda t: finals[t.id][0] - _OPTIMISM * finals[t.id][1])
        for index, rate in reversed(list(enumerate(outlook.forecast.reversal_rates))):
            share = min(max((rate - _HARMLESS_RATE) / (_CHANCE_RATE - _HARMLESS_RATE), _LEAST_LOOKS), 1)
            due = share * outlook.arrived[index] - outlook.passed[index]
            best = [t for t in hoped if any(map(t.has_just_reached, self.rungs_of(t)[index : index + 1]))]
            if not self.run.keeps_progress and due < 1 + _BEST_ARRIVALS:
                best = [trial for trial in best[:_BEST_ARRIVALS] if trial is outlook.at_hand]
            if due >= 1 and best:
                return best[:1]
        return []

    def _closing(self, outlook: _Outlook) -> list[LiveTrial]:
        """The trials that go on once no new one is to come. One besides the baseline always finishes."""
        has_work_left = outlook.spare_trainings + _CLOSING_TRAININGS >= 0
        due = outlook.with_chance(_CLOSING_CHANCE)
        if not due and outlook.forecast.reversal_rates[0] < _HARMLESS_RATE:
            # The model smooths small leads away, but where trials keep their order, those win.
            due = [trial for trial in outlook.leaders(0) if self._model.is_ahead_of_best(trial.id)][:1]
        if has_work_left and due:
            return due
        # A paused trial that holds the best score is finished, since only a completed trial wins.
        if due := [trial for trial in outlook.paused if trial.id == outlook.forecast.record_holder]:
            return due
        if any(not trial.is_baseline for trial in outlook.running):
            return []
        return outlook.leaders(0.5 if self.trials.has_finalist else 0)[:1]

    def _short_of_time(self, outlook: _Outlook, chosen: LiveTrial | None) -> LiveTrial | None:
        """The best trial that can finish within the time budget, if it could not after `chosen` has run."""
        if (left := self.trials.seconds_left()) == math.inf:
            return None
        leaders = outlook.leaders(_CLOSING_CHANCE if self.trials.has_finalist else 0)
        in_time = [trial for trial in leaders if self._seconds_to_end(trial, outlook.at_hand) <= left]
        for leader in (in_time or leaders)[:1]:
            turn = self._turn(chosen, outlook.at_hand) if chosen else self._new_turn(leader)
            if _TIME_MARGIN * self._seconds_to_end(leader, None, after=turn) >= left:
                return leader
        return None

    def _seconds_to_end(self, trial: LiveTrial, at_hand: LiveTrial | None, after: float = 0) -> float:
        length, start_up = self.lengths[trial.id], self.start_up()
        # The seconds of a later evaluation may include a part of the run for a second time.
        timed = (each for each in trial.evaluations if each.number >= min(length.rungs[0], trial.reached))
        pace = min(each.seconds / (start_up + each.number) for each in timed)
        return pace * (after + self._overhead(trial, at_hand) + length.evaluations - trial.reached)
