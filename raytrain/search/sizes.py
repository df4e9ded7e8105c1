"""The sizes at which a sweep trains, and which of them gets the next new trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from raytrain.search.curve_model.model import FIRST_TRIALS
from raytrain.search.planned_trials import (
    FIRST_TRAININGS,
    LATER_SHARE,
    TRAINED_SHARE,
    USUAL_COST,
    kept_for_full_size,
    proxy_shares,
)
from raytrain.search.schedulers.base import LiveTrial, Scheduler
from raytrain.search.searchers.base import Searcher
from raytrain.state.trial import Status, Trial

# The proxies get at most this share of a time budget, since only the full size can win.
_BUDGET_SHARE = 1 / 3


@dataclass(eq=False)
class Size:
    """A proxy or the full size. Scores compare only within a size, so each has a search of its own."""

    proxy: int | None
    searcher: Searcher
    scheduler: Scheduler
    trials: list[LiveTrial] = field(default_factory=list)
    is_exhausted: bool = False
    # The trials that have ended count with all their time, also if they have no score to show for it.
    _ended_seconds: float = 0.0

    def add(self, trial: Trial) -> LiveTrial:
        scheduler, params = self.scheduler, trial.segments[0].params
        scheduler.lengths.add(trial.id, params)
        if model := scheduler.run.model:
            model.add(trial)
        self.trials.append(live := LiveTrial(trial.id, len(self.trials), params, trial.is_baseline))
        scheduler.trials.add(live)
        scheduler.on_add(live)
        return live

    def observe(self, trial: Trial, live: LiveTrial, is_last: bool) -> None:
        scheduler = self.scheduler
        live.evaluations.append(evaluation := trial.evaluations[len(live.evaluations)])
        live.params = trial.segments[evaluation.segment].params
        self.searcher.observe(trial, evaluation)
        if model := scheduler.run.model:
            model.observe(trial.id, evaluation, is_last)
        if trial.id not in scheduler.trials.by_id:
            return
        if scheduler.rungs != []:
            # A trial pauses at each rung, and a "start" event follows if it goes on.
            scheduler.trials.set_status(live, "paused" if scheduler.is_at_rung(live) else "running")
        scheduler.on_result(live, is_last)

    def conclude(self, trial: Trial, live: LiveTrial, status: Status, is_first: bool) -> None:
        scheduler, model = self.scheduler, self.scheduler.run.model
        if model:
            model.conclude(trial, status)
        if status == "completed" and scheduler.lengths.learn(trial.id, live.reached):
            if model:
                model.follow_lengths()
            scheduler.on_new_lengths()
        if is_first:
            self._ended_seconds += trial.worker_seconds
            scheduler.trials.remove(live)
            scheduler.trials.has_finalist |= status == "completed" and not trial.is_baseline
            scheduler.on_end(live, status)
            self.searcher.conclude(trial)

    @property
    def seconds(self) -> float:
        live = self.scheduler.trials.by_id.values()
        return self._ended_seconds + sum(trial.evaluations[-1].seconds for trial in live if trial.evaluations)

    @property
    def training_seconds(self) -> float:
        """What one whole run takes. It is 0 while that is unknown."""
        if not (furthest := max(self.trials, key=lambda trial: trial.reached, default=None)):
            return 0
        seconds = furthest.evaluations[-1].seconds if furthest.evaluations else 0
        return seconds / max(furthest.reached, 1) * self.scheduler.lengths[furthest.id].evaluations

    @property
    def has_begun(self) -> bool:
        """Whether its searcher has drawn a trial."""
        return bool(self.scheduler.run.model and self.scheduler.run.model.first_trial)


def size_to_search(sizes: Sequence[Size], undrawn: int, seconds_left: float) -> Size:
    """`sizes` are the proxies, cheapest first, and then the full size."""
    *proxies, full = sizes
    if not proxies:
        return full
    planned = undrawn + sum(len(size.trials) for size in sizes)
    kept = kept_for_full_size(planned)
    if undrawn <= max(kept - len(full.trials), 1):
        return full
    seconds = _proxy_seconds(proxies, full, seconds_left)
    shares = dict(zip(proxies, proxy_shares(len(proxies)), strict=True))
    wanted = [size for size in proxies if size.seconds < shares[size] * seconds]
    if len(proxies[0].trials) < FIRST_TRIALS and seconds_left == math.inf:
        # Fewer trials would be paid for, and tell the next size nothing.
        wanted = proxies[:1]
    wanted = [size for size in wanted if not size.is_exhausted]
    # A proxy takes more than its share of the trials only once the others have had their seconds.
    modest = [size for size in wanted if len(size.trials) < shares[size] * (planned - kept)]
    return [*modest, *wanted, full][0]


def _proxy_seconds(proxies: Sequence[Size], full: Size, seconds_left: float) -> float:
    """What all proxies may have spent by now. They get no more once the full size contradicts them."""
    assert full.scheduler.run.model
    budget = sum(size.seconds for size in proxies) + seconds_left
    guess = max(full.seconds, proxies[0].training_seconds / USUAL_COST or math.inf)
    training = full.training_seconds or guess
    if training == math.inf:
        return _BUDGET_SHARE * budget
    # Trials that have just started count too, or many workers would all turn to the full size at once.
    unheard = sum(not trial.evaluations for trial in full.scheduler.trials.having("running"))
    beyond_first = max(full.seconds + (unheard * TRAINED_SHARE - 1) * training, 0)
    later = LATER_SHARE * full.scheduler.run.model.trust() * beyond_first
    return min(FIRST_TRAININGS * training + later, _BUDGET_SHARE * budget)
