"""A sweep's queue: the searcher draws trials, and the scheduler stops, pauses and clones them."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from raytrain.errors import Failure, InputError
from raytrain.formatting import counted
from raytrain.output import logger
from raytrain.search.initial import segment_at
from raytrain.search.schedulers.base import Clone, Decision, LiveTrial, Scheduler
from raytrain.search.schedulers.cloning import cloned_segment
from raytrain.search.searchers.base import Exhausted
from raytrain.search.searchers.simple import GridSearch
from raytrain.search.sizes import Size, size_to_search
from raytrain.search.space import MAX_GRID_POINTS, Params, Space
from raytrain.search.trial_queue import TrialQueue
from raytrain.search.typed_values import tried_text
from raytrain.state.sweep_state import Event, SweepState
from raytrain.state.trial import ConfigSegment, Status, Trial

# After this many suggestions in a row that were tried already, the space is searched point by point.
_PATIENCE = 50
# In packs, this share of a sweep's trials starts at once. The rest wait until most of those have a score.
_FIRST_SHARE, _FIRST_TRIALS, _HEARD_SHARE = 0.5, 4, 0.75


class SearchQueue(TrialQueue):
    """Logs each event that the searcher and the scheduler see in the state, and replays them to resume."""

    def __init__(
        self, state: SweepState, space: Space, sizes: Sequence[Size], initial: Sequence[ConfigSegment] = ()
    ) -> None:
        """`sizes` are the proxies, cheapest first, and then the full size."""
        super().__init__(state.trials)
        self._state, self._space, self._initial = state, space, initial
        self._sizes, self._full = sizes, sizes[-1]
        self._full.scheduler.trials.seconds_left = lambda: self.seconds_left()
        # Every trial as its scheduler has seen it, also those that have ended.
        self._seen: dict[str, LiveTrial] = {}
        # An audit, or a NaN that comes as it is stopped, ends a trial for a second time.
        self._stored_ends = Counter(name for event, name in state.events if event == "end")
        self._concluded: set[str] = set()
        self._by_id = {trial.id: trial for trial in state.trials}
        self._by_identity = {space.identity(trial.segments[0]): trial for trial in state.trials}
        self._replay()
        if not state.trials and space.trainable.has_baseline and state.spec.train_baseline:
            self._add(space.baseline(), is_baseline=True)
        self._is_at_target = False
        self._end_at_target()

    def _size_of(self, trial: Trial) -> Size:
        return self._full if trial.proxy is None else self._sizes[trial.proxy]

    def _scheduler_of(self, trial: Trial) -> Scheduler:
        return self._size_of(trial).scheduler

    def _replay(self) -> None:
        """The state already holds what was decided. A replay only brings back the memory behind it."""
        for event, trial_id in self._state.events:
            trial = self._by_id[trial_id]
            if event == "add":
                self._size_of(trial).searcher.recall(trial)
            self._tell(event, trial)
        for size in self._sizes:
            size.scheduler.trials.to_stop.clear()
            size.scheduler.trials.to_clone.clear()
        for trial in self.unfinished.values():
            self._seen[trial.id].params = trial.segments[-1].params

    def _log(self, event: Event, trial: Trial) -> None:
        self._state.events.append((event, trial.id))
        self._tell(event, trial)

    def _tell(self, event: Event, trial: Trial) -> None:
        size = self._size_of(trial)
        if event == "add":
            # A population or a bracket is under way, so an added trial runs beside it as the baseline does.
            is_apart = size.scheduler.is_synchronous and trial.id in self._state.added
            self._seen[trial.id] = size.add(replace(trial, is_baseline=True) if is_apart else trial)
            return
        live, waiting = self._seen[trial.id], size.scheduler.trials
        if event in ("result", "last result"):
            size.observe(trial, live, is_last=event == "last result")
        elif event == "end":
            is_first = trial.id not in self._concluded
            was_stopped = trial.id in self._state.audited or self._stored_ends[trial.id] > 1
            status = "stopped" if is_first and was_stopped else trial.status
            self._concluded.add(trial.id)
            size.conclude(trial, live, status, is_first)
        elif event == "start":
            waiting.set_status(live, "running")
        elif event == "no more":
            waiting.expects_more = False
        elif event == "reminder" and trial.id in waiting.by_id:
            size.scheduler.on_deadlock(live)

    def remaining(self) -> int:
        return len(self.unfinished) + self._undrawn()

    def slots_needed(self) -> int:
        closed = (size.scheduler for size in self._sizes if not size.scheduler.trials.expects_more)
        return self.remaining() - sum(len(scheduler.reserves()) for scheduler in closed)

    def _undrawn(self) -> int:
        most = (self._state.spec.most_at_full_size or math.inf) + len(self._state.added)
        is_over = self._full.is_exhausted or len(self._full.trials) >= most
        return 0 if is_over else max(self._state.planned_trials - len(self._state.trials), 0)

    def may_train(self, trial: Trial) -> bool:
        return trial.status == "running" and not self._scheduler_of(trial).trials.is_waiting(trial.id)

    def wait_at(self, trial: Trial) -> float:
        scheduler = self._scheduler_of(trial)
        live = scheduler.trials.by_id.get(trial.id)
        return scheduler.next_decision(live) if live else math.inf

    def next_trial(self, training: Collection[str]) -> Trial | None:
        added = (self.unfinished.get(name) for name in self._state.added if name not in training)
        if first := next(filter(self.may_train, filter(None, added)), None):
            return first
        while self._full.scheduler.is_synchronous and self._draw(self._full, training):
            continue
        is_reminded = False
        while True:
            if trial := super().next_trial(training):
                return trial
            is_initial = any(self._space.identity(each) not in self._by_identity for each in self._initial)
            size = (
                self._full
                if is_initial
                else size_to_search(self._sizes, self._undrawn(), self.seconds_left())
            )
            chosen = self._choice(size)
            self._follow_scheduler()
            if chosen is None and training and self._undrawn() and self._awaits_results(size):
                return None
            if chosen is None and (self._draw(size, training) or self._close(size)):
                continue
            if chosen is None and size is not self._full and size.is_exhausted:
                continue
            if chosen is None and not training and self.unfinished:
                # A trial that the others were waiting for has ended, and the scheduler has not noticed.
                chosen = next(iter(self.unfinished))
                if not is_reminded:
                    self._log("reminder", self._by_id[chosen])
                    self._follow_scheduler()
                    is_reminded = True
                    continue
            if chosen is None or chosen in training:
                return None
            self._log("start", self._by_id[chosen])

    def _choice(self, searched: Size) -> str | None:
        """Trials that are drawn go first, and then the leaders of a proxy whose turn is over."""
        if searched is not self._full and (ready := self._full.scheduler.trials.having("ready")):
            return ready[0].id
        others = [size for size in self._sizes[:-1] if size is not searched]
        for size in others:
            self._close(size)
        choices = (size.scheduler.next_trial() for size in [*others, searched])
        return next((live.id for live in choices if live), None)

    def _close(self, size: Size) -> bool:
        """Tell its scheduler, once, that no more trials are coming: at all, or until one has ended."""
        if not size.scheduler.trials.expects_more:
            return False
        # An event names a trial. This one names the last of that size to be drawn.
        self._log("no more", self._by_id[size.trials[-1].id])
        self._follow_scheduler()
        return True

    def _draw(self, size: Size, training: Collection[str]) -> bool:
        """Add a trial, if one is wanted and can be found."""
        if not self._undrawn():
            return False
        for segment in self._initial:
            if segment.proxy == size.proxy and self._space.identity(segment) not in self._by_identity:
                self._add(segment)
                return True
        for draw, params in self._suggestions(size, training):
            failure = None
            try:
                segment = self._space.segment(params, draw, size.proxy)
            except Exception as error:
                segment = ConfigSegment(params, params, draw=draw, proxy=size.proxy)
                failure = Failure.of(error)
            if twin := self._by_identity.get(self._space.identity(segment)):
                size.searcher.reject(draw, twin)
                continue
            trial = self._add(segment)
            if failure:
                self.end(trial, "failed", failure)
            return True
        return False

    def _awaits_results(self, size: Size) -> bool:
        """A pack may have room for the whole sweep, which would leave the searcher nothing to learn from.

        And a size's first trial is the cheaper sizes' best, which is known only once theirs have ended.
        """
        cheaper = self._sizes[: self._sizes.index(size)]
        if not size.has_begun and any(each.scheduler.trials.having("running") for each in cheaper):
            return True
        if not self.is_packed() or self._full.scheduler.is_synchronous:
            return False
        trials, first = self._state.trials, math.ceil(self._state.spec.trials * _FIRST_SHARE)
        if not self._full.searcher.learns or len(trials) < max(first, _FIRST_TRIALS):
            return False
        return sum(bool(t.evaluations) or t.status != "running" for t in trials) < _HEARD_SHARE * first

    def _suggestions(self, size: Size, training: Collection[str]) -> Iterator[tuple[int, Params]]:
        state, misses = self._state, 0
        while True:
            if misses == _PATIENCE and not isinstance(size.searcher, GridSearch):
                if not 0 < (self._space.size() or 0) <= MAX_GRID_POINTS:
                    break
                size.searcher = GridSearch(self._space, state.spec.objective)
            try:
                params = size.searcher.suggest(state.draws, state.trials)
            except Exhausted:
                break
            if params is None:
                if training or self.unfinished:
                    return
                break
            state.draws += 1
            misses += 1
            yield state.draws - 1, params
        size.is_exhausted = True
        if size is self._full:
            logger.info(
                f"The search has no new configuration, so the sweep has {counted(len(state.trials), 'trial')}"
                f", not {state.spec.trials}. To train one several times, use --average-over seed=0,1,2 or "
                "--confirm"
            )

    def add(self, values: Params) -> Trial:
        """One more trial at full size, which goes before all others. Raises `InputError`."""
        try:
            segment = segment_at(self._space, values)
        except Exception as error:
            # The user's own functions work out the settings, and their failure must not end the sweep.
            raise InputError(Failure.of(error).message) from error
        if twin := self._by_identity.get(self._space.identity(segment)):
            raise InputError(tried_text(twin))
        self._log("start", trial := self._add(segment, is_added=True))
        return trial

    def _add(self, segment: ConfigSegment, is_baseline: bool = False, is_added: bool = False) -> Trial:
        state = self._state
        trial = Trial(f"t{len(state.trials):03d}", [segment], is_baseline)
        state.trials.append(trial)
        state.added += [trial.id] * is_added
        state.confirmation = None
        self._by_id[trial.id] = self.unfinished[trial.id] = trial
        self._by_identity[self._space.identity(segment)] = trial
        self._log("add", trial)
        return trial

    def evaluated(self, trial: Trial, may_stop: bool = True) -> None:
        """Without `may_stop`, the scheduler learns from the result, and cannot end or pause this trial."""
        self._log("last result" if trial.is_at_end else "result", trial)
        super().evaluated(trial)
        scheduler = self._scheduler_of(trial)
        if (live := scheduler.trials.by_id.get(trial.id)) and scheduler.is_at_rung(live):
            if not (scheduler.run.has_checkpoints or self._undrawn()):
                # A script would otherwise pause for a new trial that never comes, and start again at once.
                self._close(self._size_of(trial))
            may_decide = may_stop and not scheduler.is_nearly_done(live)
            decision = scheduler.decide(live) if may_decide else Decision.CONTINUE
            if decision is Decision.CONTINUE:
                self._log("start", trial)
            elif decision is Decision.STOP:
                scheduler.trials.stop(live)
        self._follow_scheduler(None if may_stop else trial.id)

    def end(self, trial: Trial, status: Status, failure: Failure | None = None) -> None:
        super().end(trial, status, failure)
        self._log("end", trial)
        self._end_at_target()
        self._follow_scheduler()

    def _end_at_target(self) -> None:
        """No more is drawn, and the trials under way keep their scores. Audited and added trials go on."""
        if self._is_at_target or not self._state.trial_at_target():
            return
        self._is_at_target = self._full.is_exhausted = True
        for trial in list(self.unfinished.values()):
            if trial.status == "running" and trial.id not in self._state.audited + self._state.added:
                self.end(trial, "stopped")

    def diverged_late(self, trial: Trial, failure: Failure) -> None:
        super().diverged_late(trial, failure)
        if trial.status == "stopped":
            trial.status, trial.failure = "diverged", failure
            self._log("end", trial)

    def _follow_scheduler(self, spared: str | None = None) -> None:
        for live in (size.scheduler.trials for size in self._sizes):
            stopped, live.to_stop = live.to_stop, []
            clones, live.to_clone = live.to_clone, []
            for clone in clones:
                if clone.trial_id in self.unfinished:
                    self._clone(clone)
            for trial in map(self._by_id.__getitem__, stopped):
                if trial.id in self.unfinished and trial.id != spared and not trial.is_baseline:
                    self.end(trial, "stopped")

    def _clone(self, clone: Clone) -> None:
        trial, parent = self._by_id[clone.trial_id], self._by_id[clone.parent_id]
        source = parent.evaluations[clone.evaluation_index]
        trial.segments.append(cloned_segment(self._space, parent, source, clone.params))
        trial.step, trial.checkpoints = source.step, [source.checkpoint] if source.checkpoint else []
        trial.snapshots = [each for each in parent.snapshots if each.step <= source.step]
        self._seen[trial.id].params = trial.segments[-1].params

    def reopen(self, trial: Trial) -> None:
        """Let a stopped trial run to its end. Without a checkpoint, it repeats the steps that it had done."""
        self._state.audited.append(trial.id)
        self._state.confirmation, self.unfinished[trial.id] = None, trial
        trial.status, trial.step = "running", trial.step if trial.checkpoints else 0

    def pinned_checkpoint(self, trial: Trial) -> str | None:
        index = self._scheduler_of(trial).pinned_evaluation(trial.id)
        return None if index is None else trial.evaluations[index].checkpoint
