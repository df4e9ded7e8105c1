"""A sweep's agenda: the searcher draws trials, and the scheduler stops, pauses and clones them."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from raytrain.errors import Failure
from raytrain.results.progress import say
from raytrain.results.record import Event, Phase, Record, Status, Trial
from raytrain.search.agenda import Agenda
from raytrain.search.schedulers.adapter import Clone, TuneAdapter
from raytrain.search.schedulers.choosing import Scheduling
from raytrain.search.schedulers.cloning import cloned_phase
from raytrain.search.schedulers.rungs import EVALUATIONS, SECONDS, STEPS
from raytrain.search.searchers.base import Exhausted, Searcher
from raytrain.search.searchers.simple import GridSearch
from raytrain.search.space import MAX_GRID_POINTS, Params, Space

# After this many suggestions in a row that were tried already, the space is searched point by point.
_PATIENCE = 50


class Strategy(Agenda):
    def __init__(self, record: Record, space: Space, searcher: Searcher, scheduling: Scheduling) -> None:
        super().__init__(record.trials)
        self._record, self._space, self._searcher, self._scheduling = record, space, searcher, scheduling
        self._adapter = TuneAdapter(scheduling, space.config.seed, getattr(searcher, "searcher", None))
        self._by_id = {trial.id: trial for trial in record.trials}
        self._by_identity = {space.identity(trial.phases[0]): trial for trial in record.trials}
        self._reports: Counter[str] = Counter()
        self._is_exhausted = False
        self._replay()
        if not record.trials:
            self._add(space.baseline())

    def _replay(self) -> None:
        """The record already holds what was decided. This only brings back the memory behind it."""
        for event, trial_id in self._record.events:
            if event == "add":
                self._searcher.recall(self._by_id[trial_id])
            self._tell(event, self._by_id[trial_id])
        self._adapter.take_decisions()
        for trial in self.unfinished.values():
            self._adapter.set_params(trial.id, trial.phases[-1].params)

    def _log(self, event: Event, trial: Trial) -> None:
        self._record.events.append((event, trial.id))
        self._tell(event, trial)

    def _tell(self, event: Event, trial: Trial) -> None:
        adapter = self._adapter
        if event == "add":
            if not (trial.is_baseline and self._scheduling.is_synchronous):
                adapter.add(trial.id, trial.phases[0].params, trial.is_baseline)
        elif event == "no more":
            adapter.expect_no_more()
        elif event == "start":
            adapter.start(trial.id)
        elif event == "reminder":
            adapter.remind(trial.id)
        elif event in ("result", "last result"):
            evaluation = trial.evaluations[self._reports[trial.id]]
            self._reports[trial.id] += 1
            result: dict[str, Any] = {
                **{
                    name: math.nan if v is None else v
                    for name, v in evaluation.scores[evaluation.weights].items()
                },
                "objective": evaluation.objective,
                "trial_id": trial.id,
                EVALUATIONS: evaluation.number,
                STEPS: evaluation.step,
                SECONDS: evaluation.seconds,
            }
            self._searcher.observe(trial, result)
            adapter.set_params(trial.id, trial.phases[evaluation.phase].params)
            adapter.report(trial.id, result, is_last=event == "last result")
            if trial.is_baseline and adapter.is_held(trial.id):
                adapter.end(trial.id, has_failed=False)
        elif event == "end":
            adapter.end(trial.id, has_failed=trial.objective is None)
            self._searcher.conclude(trial)

    def remaining(self) -> int:
        return len(self.unfinished) + self._undrawn()

    def slots_needed(self) -> int:
        return self.remaining() - self._adapter.reserve_count()

    def _undrawn(self) -> int:
        return 0 if self._is_exhausted else max(self._record.setup.trials - len(self._record.trials), 0)

    def may_train(self, trial: Trial) -> bool:
        return trial.status == "running" and not self._adapter.is_held(trial.id)

    def next_trial(self, training: Collection[str]) -> Trial | None:
        while self._scheduling.is_synchronous and self._draw(training):
            continue
        is_reminded = False
        while True:
            if trial := super().next_trial(training):
                return trial
            chosen = self._adapter.choose()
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
        if not self._adapter.expects_trials:
            return False
        # An event names a trial. This one names the last to be drawn.
        self._log("no more", self._record.trials[-1])
        self._follow_scheduler()
        return True

    def _draw(self, training: Collection[str]) -> bool:
        """Add a trial, if one is wanted and can be found."""
        if not self._undrawn():
            return False
        for draw, params in self._suggestions(training):
            failure = None
            try:
                phase = self._space.phase(params, draw)
            except Exception as error:
                phase, failure = Phase(params, params, draw=draw), Failure.of(error)
            if twin := self._by_identity.get(self._space.identity(phase)):
                self._searcher.reject(draw, twin)
                continue
            trial = self._add(phase)
            if failure:
                self.end(trial, "failed", failure)
            return True
        return False

    def _suggestions(self, training: Collection[str]) -> Iterator[tuple[int, Params]]:
        record, misses = self._record, 0
        while True:
            if misses == _PATIENCE and not isinstance(self._searcher, GridSearch):
                if not 0 < (self._space.size() or 0) <= MAX_GRID_POINTS:
                    break
                self._searcher = GridSearch(self._space, record.setup.objective)
            try:
                params = self._searcher.suggest(record.draws, record.trials)
            except Exhausted:
                break
            if params is None:
                if training or self.unfinished:
                    return
                break
            record.draws += 1
            misses += 1
            yield record.draws - 1, params
        self._is_exhausted = True
        say(
            f"The search has no new configuration, so there are {len(record.trials)} trials, not "
            f"{record.setup.trials}. To train one several times, sweep `seed` or use --confirm"
        )

    def _add(self, phase: Phase) -> Trial:
        record = self._record
        trial = Trial(f"t{len(record.trials):03d}", [phase], is_baseline=not record.trials)
        record.trials.append(trial)
        record.confirmation = None
        self._by_id[trial.id] = self.unfinished[trial.id] = trial
        self._by_identity[self._space.identity(phase)] = trial
        self._log("add", trial)
        return trial

    def evaluated(self, trial: Trial) -> None:
        self._log("last result" if trial.step >= trial.total_steps else "result", trial)
        super().evaluated(trial)
        self._follow_scheduler()

    def end(self, trial: Trial, status: Status, failure: Failure | None = None) -> None:
        super().end(trial, status, failure)
        self._log("end", trial)
        self._follow_scheduler()

    def _follow_scheduler(self) -> None:
        stopped, clones = self._adapter.take_decisions()
        for clone in clones:
            if clone.trial_id in self.unfinished:
                self._clone(clone)
        for trial_id in stopped:
            if trial_id in self.unfinished and not self._by_id[trial_id].is_baseline:
                self.end(self._by_id[trial_id], "stopped")

    def _clone(self, clone: Clone) -> None:
        trial, donor = self._by_id[clone.trial_id], self._by_id[clone.source.trial_id]
        source = donor.evaluations[clone.source.evaluation_index]
        trial.phases.append(cloned_phase(self._space, donor, source, clone.params))
        trial.step, trial.checkpoints = source.step, [source.checkpoint] if source.checkpoint else []
        self._adapter.set_params(trial.id, trial.phases[-1].params)

    def lent_checkpoint(self, trial: Trial) -> str | None:
        saved = self._adapter.lent(trial.id)
        return trial.evaluations[saved.evaluation_index].checkpoint if saved else None
