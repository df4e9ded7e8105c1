"""The sizes at which a sweep trains, and which of them gets the next new trial."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from raytrain.search.schedulers.base import LiveTrial, Scheduler
from raytrain.search.searchers.base import Searcher
from raytrain.state.trial import Status, Trial

# The proxies first get this many full trainings' worth of seconds.
_FIRST_TRAININGS = 0.75
# This share of the trials is kept for the full size.
_FULL_SHARE = 0.15


@dataclass(eq=False)
class Size:
    """A proxy or the full size. Scores compare only within a size, so each has a search of its own."""

    proxy: int | None
    searcher: Searcher
    scheduler: Scheduler
    trials: list[LiveTrial] = field(default_factory=list)
    is_exhausted: bool = False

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
            scheduler.trials.remove(live)
            scheduler.trials.has_finalist |= status == "completed" and not trial.is_baseline
            scheduler.on_end(live, status)
            self.searcher.conclude(trial)

    @property
    def seconds(self) -> float:
        return sum(trial.evaluations[-1].seconds for trial in self.trials if trial.evaluations)


def size_to_search(sizes: Sequence[Size], undrawn: int) -> Size:
    """`sizes` are the proxies, cheapest first, and then the full size."""
    *proxies, full = sizes
    drawn = sum(len(size.trials) for size in sizes)
    room = drawn + undrawn - math.ceil(_FULL_SHARE * (drawn + undrawn)) - 1
    for size in proxies:
        has_time = not full.seconds or size.seconds < _FIRST_TRAININGS * full.seconds / len(proxies)
        if undrawn > 1 and not size.is_exhausted and len(size.trials) < room / len(proxies) and has_time:
            return size
    return full
