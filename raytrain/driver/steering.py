"""Carries out what `raytrain stop` and `raytrain add` ask of a sweep."""

from datetime import date
from functools import partial

from raytrain.driver.writer import StateWriter
from raytrain.errors import InputError, require
from raytrain.formatting import counted, number, settings
from raytrain.output import logger
from raytrain.search.search_queue import SearchQueue
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.requests import Inbox, SteeringRequest


class Steering:
    """A request that comes again after a kill does no harm: its trial exists, or has ended."""

    def __init__(self, inbox: Inbox, state: SweepState, writer: StateWriter, search: TrialQueue) -> None:
        self._inbox, self._state, self._writer, self._search = inbox, state, writer, search

    def carry_out(self, queue: TrialQueue) -> bool:
        """`queue` is the one in training, which may be a confirmation's. Gives whether any had come."""
        for name, request in (requests := self._inbox.take()):
            try:
                text, is_refusal = self._add(request) if request.add else self._stop(request, queue), False
            except InputError as error:
                text, is_refusal = str(error), True
                logger.warning(f"`raytrain {'add' if request.add else 'stop'}` was refused: {error}")
            self._writer.once_saved(partial(self._inbox.answer, name, text, is_refusal))
            self._writer.hurry()
        return bool(requests)

    def goes_before(self, queue: TrialQueue) -> bool:
        """Whether an added trial is waiting in the search. It may be a finalist, so a confirmation waits."""
        return queue is not self._search and bool(self._search.remaining())

    def _add(self, request: SteeringRequest) -> str:
        if not isinstance(self._search, SearchQueue):
            raise InputError("a single run has no other trials")
        trial = self._search.add(request.add)
        self._note(f"{trial.id} was added")
        return f"{trial.id} runs next: {settings(trial.segments[0].params)}"

    def _stop(self, request: SteeringRequest, queue: TrialQueue) -> str:
        state = self._state
        require(request.sweep_id == state.id, "the sweep has started afresh, with other trials")
        named, lines = state.with_seed_runs(request.stop), []
        for trial in named:
            if trial.status in ("running", "stopped") and trial.id not in state.stopped:
                state.stopped.append(trial.id)
                self._note(f"{trial.id} was stopped for good")
            # Stopping one run of a confirmation may end the others.
            if trial.status == "running":
                self._end(trial, queue)
                lines.append(f"{trial.id} is stopped {trial.position}{self._score(trial)}")
            elif trial.id in request.stop:
                lines.append(f"{trial.id} had already {trial.status}")
        return "\n".join(lines)

    def _end(self, trial: Trial, queue: TrialQueue) -> None:
        """The controller closes only what has ended in the queue that it trains."""
        owners = (each for each in (queue, self._search) if trial.id in each.unfinished)
        (owner := next(owners, TrialQueue([trial]))).end(trial, "stopped")
        if owner is not queue:
            queue.newly_ended += owner.newly_ended
            owner.newly_ended.clear()

    def _score(self, trial: Trial) -> str:
        metric = self._state.spec.objective.metric
        return (
            ", before any score" if trial.objective is None else f", with {metric} {number(trial.objective)}"
        )

    def _note(self, edit: str) -> None:
        logger.info(f"On request, {edit}")
        self._state.edits.append(f"{date.today()}, after {counted(len(self._state.trials), 'trial')}: {edit}")
