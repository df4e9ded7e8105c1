"""A sweep's queue: the searcher draws trials, and the scheduler stops, pauses and clones them."""

import math
from collections.abc import Collection, Iterator, Sequence

from raytrain.errors import Failure
from raytrain.formatting import counted
from raytrain.output import logger
from raytrain.search.schedulers.base import Clone, Decision, LiveTrial, Scheduler
from raytrain.search.schedulers.cloning import cloned_segment
from raytrain.search.searchers.base import Exhausted, Searcher
from raytrain.search.searchers.simple import GridSearch
from raytrain.search.space import MAX_GRID_POINTS, Params, Space
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.sweep_state import Event, SweepState
from raytrain.state.trial import ConfigSegment, Status, Trial

# After this many suggestions in a row that were tried already, the space is searched point by point.
_PATIENCE = 50
# In packs, this share of a sweep's trials starts at once. The rest wait until most of those have a score.
_FIRST_SHARE, _FIRST_TRIALS, _HEARD_SHARE = 0.5, 4, 0.75


class SearchQueue(TrialQueue):
    """Logs each event that the searcher and the scheduler see in the state, and replays them to resume."""

    def __init__(
        self,
        state: SweepState,
        space: Space,
        searcher: Searcher,
        scheduler: Scheduler,
        initial: Sequence[ConfigSegment] = (),
    ) -> None:
        super().__init__(state.trials)
        self._state, self._space, self._searcher, self._scheduler = state, space, searcher, scheduler
        self._model, self._initial, self._live = scheduler.run.model, initial, scheduler.trials
        self._live.seconds_left = lambda: self.seconds_left()
        # Every trial as the scheduler has seen it, also those that have ended.
        self._seen: dict[str, LiveTrial] = {}
        # An audit ends a trial for a second time.
        self._concluded: set[str] = set()
        self._by_id = {trial.id: trial for trial in state.trials}
        self._by_identity = {space.identity(trial.segments[0]): trial for trial in state.trials}
        self._is_exhausted = False
        self._replay()
        if not state.trials and space.trainable.has_baseline:
            self._add(space.baseline())

    def _replay(self) -> None:
        """The state already holds what was decided. A replay only brings back the memory behind it."""
        for event, trial_id in self._state.events:
            if event == "add":
                self._searcher.recall(self._by_id[trial_id])
            self._tell(event, self._by_id[trial_id])
        self._live.to_stop.clear()
        self._live.to_clone.clear()
        for trial in self.unfinished.values():
            self._seen[trial.id].params = trial.segments[-1].params

    def _log(self, event: Event, trial: Trial) -> None:
        self._state.events.append((event, trial.id))
        self._tell(event, trial)

    def _tell(self, event: Event, trial: Trial) -> None:
        if event == "add":
            self._tell_added(trial)
        elif event in ("result", "last result"):
            self._tell_result(trial, is_last=event == "last result")
        elif event == "end":
            self._tell_ended(trial)
        elif event == "start":
            self._live.set_status(self._seen[trial.id], "running")
        elif event == "no more":
            self._live.expects_more = False
        elif event == "reminder" and trial.id in self._live.by_id:
            self._scheduler.on_deadlock(self._seen[trial.id])

    def _tell_added(self, trial: Trial) -> None:
        self._scheduler.lengths.add(trial.id, trial.segments[0].params)
        if self._model:
            self._model.add(trial)
        live = LiveTrial(trial.id, len(self._seen), trial.segments[0].params, trial.is_baseline)
        self._seen[trial.id] = live
        self._live.add(live)
        self._scheduler.on_add(live)

    def _tell_result(self, trial: Trial, is_last: bool) -> None:
        live = self._seen[trial.id]
        live.evaluations.append(evaluation := trial.evaluations[len(live.evaluations)])
        live.params = trial.segments[evaluation.segment].params
        self._searcher.observe(trial, evaluation)
        if self._model:
            self._model.observe(trial.id, evaluation, is_last)
        if trial.id not in self._live.by_id:
            return
        if self._scheduler.rungs != []:
            # A trial pauses at each rung, and a "start" event follows if it goes on.
            self._live.set_status(live, "paused" if self._scheduler.is_at_rung(live) else "running")
        self._scheduler.on_result(live, is_last)

    def _tell_ended(self, trial: Trial) -> None:
        is_first = trial.id not in self._concluded
        status = "stopped" if is_first and trial.id in self._state.audited else trial.status
        if self._model:
            self._model.conclude(trial, status)
        if status == "completed" and self._scheduler.lengths.learn(trial.id, self._seen[trial.id].reached):
            if self._model:
                self._model.follow_lengths()
            self._scheduler.on_new_lengths()
        if is_first:
            self._concluded.add(trial.id)
            self._live.remove(self._seen[trial.id])
            self._live.has_finalist |= status == "completed" and not trial.is_baseline
            self._scheduler.on_end(self._seen[trial.id], status)
            self._searcher.conclude(trial)

    def remaining(self) -> int:
        return len(self.unfinished) + self._undrawn()

    def slots_needed(self) -> int:
        return self.remaining() - (0 if self._live.expects_more else len(self._scheduler.reserves()))

    def _undrawn(self) -> int:
        return 0 if self._is_exhausted else max(self._state.spec.trials - len(self._state.trials), 0)

    def may_train(self, trial: Trial) -> bool:
        return trial.status == "running" and not self._live.is_waiting(trial.id)

    def wait_at(self, trial: Trial) -> float:
        live = self._live.by_id.get(trial.id)
        return self._scheduler.next_decision(live) if live else math.inf

    def next_trial(self, training: Collection[str]) -> Trial | None:
        while self._scheduler.is_synchronous and self._draw(training):
            continue
        is_reminded = False
        while True:
            if trial := super().next_trial(training):
                return trial
            chosen = live.id if (live := self._scheduler.next_trial()) else None
            self._follow_scheduler()
            if chosen is None and training and self._undrawn() and self._awaits_results():
                return None
            if chosen is None and (self._draw(training) or self._close()):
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

    def _close(self) -> bool:
        """Tell the scheduler, once, that no more trials are coming: at all, or until one has ended."""
        if not self._live.expects_more:
            return False
        # An event names a trial. This one names the last to be drawn.
        self._log("no more", self._state.trials[-1])
        self._follow_scheduler()
        return True

    def _draw(self, training: Collection[str]) -> bool:
        """Add a trial, if one is wanted and can be found."""
        if not self._undrawn():
            return False
        for segment in self._initial:
            if self._space.identity(segment) not in self._by_identity:
                self._add(segment)
                return True
        for draw, params in self._suggestions(training):
            failure = None
            try:
                segment = self._space.segment(params, draw)
            except Exception as error:
                segment, failure = ConfigSegment(params, params, draw=draw), Failure.of(error)
            if twin := self._by_identity.get(self._space.identity(segment)):
                self._searcher.reject(draw, twin)
                continue
            trial = self._add(segment)
            if failure:
                self.end(trial, "failed", failure)
            return True
        return False

    def _awaits_results(self) -> bool:
        """A pack may have room for the whole sweep, which would leave the searcher nothing to learn from."""
        if not self.is_packed() or self._scheduler.is_synchronous:
            return False
        trials, first = self._state.trials, math.ceil(self._state.spec.trials * _FIRST_SHARE)
        if not self._searcher.learns or len(trials) < max(first, _FIRST_TRIALS):
            return False
        return sum(bool(t.evaluations) or t.status != "running" for t in trials) < _HEARD_SHARE * first

    def _suggestions(self, training: Collection[str]) -> Iterator[tuple[int, Params]]:
        state, misses = self._state, 0
        while True:
            if misses == _PATIENCE and not isinstance(self._searcher, GridSearch):
                if not 0 < (self._space.size() or 0) <= MAX_GRID_POINTS:
                    break
                self._searcher = GridSearch(self._space, state.spec.objective)
            try:
                params = self._searcher.suggest(state.draws, state.trials)
            except Exhausted:
                break
            if params is None:
                if training or self.unfinished:
                    return
                break
            state.draws += 1
            misses += 1
            yield state.draws - 1, params
        self._is_exhausted = True
        logger.info(
            f"The search has no new configuration, so the sweep has {counted(len(state.trials), 'trial')}, "
            f"not {state.spec.trials}. To train one several times, use --average-over seed=0,1,2 or --confirm"
        )

    def _add(self, segment: ConfigSegment) -> Trial:
        state = self._state
        is_baseline = not state.trials and self._space.trainable.has_baseline
        trial = Trial(f"t{len(state.trials):03d}", [segment], is_baseline)
        state.trials.append(trial)
        state.confirmation = None
        self._by_id[trial.id] = self.unfinished[trial.id] = trial
        self._by_identity[self._space.identity(segment)] = trial
        self._log("add", trial)
        return trial

    def evaluated(self, trial: Trial, may_stop: bool = True) -> None:
        """Without `may_stop`, the scheduler learns from the result, and cannot end or pause this trial."""
        self._log("last result" if trial.is_at_end else "result", trial)
        super().evaluated(trial)
        if (live := self._live.by_id.get(trial.id)) and self._scheduler.is_at_rung(live):
            if not (self._scheduler.run.has_checkpoints or self._undrawn()):
                # A script would otherwise pause for a new trial that never comes, and start again at once.
                self._close()
            may_decide = may_stop and not self._scheduler.is_nearly_done(live)
            decision = self._scheduler.decide(live) if may_decide else Decision.CONTINUE
            if decision is Decision.CONTINUE:
                self._log("start", trial)
            elif decision is Decision.STOP:
                self._live.stop(live)
        self._follow_scheduler(None if may_stop else trial.id)

    def end(self, trial: Trial, status: Status, failure: Failure | None = None) -> None:
        super().end(trial, status, failure)
        self._log("end", trial)
        self._follow_scheduler()

    def _follow_scheduler(self, spared: str | None = None) -> None:
        stopped, self._live.to_stop = self._live.to_stop, []
        clones, self._live.to_clone = self._live.to_clone, []
        for clone in clones:
            if clone.trial_id in self.unfinished:
                self._clone(clone)
        for trial_id in stopped:
            if trial_id in self.unfinished and trial_id != spared and not self._by_id[trial_id].is_baseline:
                self.end(self._by_id[trial_id], "stopped")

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
        index = self._scheduler.pinned_evaluation(trial.id)
        return None if index is None else trial.evaluations[index].checkpoint
