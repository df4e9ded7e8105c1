"""Keeps the slots of a pool busy with a queue's trials."""

from collections import Counter
from collections.abc import Callable

from raytrain.cluster.pool import Pool, WorkerLost
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.errors import Failure, InputError, RunError
from raytrain.output import logger
from raytrain.reporting.progress import Progress
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.messages import Request, SaveRequest, TestRequest, WorkerResult
from raytrain.state.sweep_state import TestResult
from raytrain.state.trial import Trial

_POLL_SECONDS = 0.2
# A trial fails when its worker has died this often with no checkpoint in between.
_CRASHES = 3
_FIRST_FAILURES = 3


class Controller:
    """The sweep's event loop: it hands trials to free slots, and passes their results on to the queue."""

    def __init__(self, store: TrialStore, stop: StopCondition, pool: Callable[[], Pool]) -> None:
        """`pool` is first called when there is work, so a finished sweep starts no cluster."""
        self._store, self._stop, self._pool = store, stop, pool
        self._state, self._writer = store.state, store.writer
        self._progress = Progress(store.state)
        # The trial that each busy slot is on, and how many segments it had then.
        self._busy: dict[str, tuple[Trial, int]] = {}
        self._crashes: Counter[str] = Counter()
        self._queue = TrialQueue([])
        # In this process: failures that an earlier one has reported must not bar the way for good.
        self._first_has_failed = False

    def train(self, queue: TrialQueue, slots_to_keep: int = 1) -> bool:
        """Train the queue's trials. Gives False if stopped early, once those under way have saved."""
        self._queue = queue
        try:
            while self._busy or (queue.remaining() and not self._stop.must_stop()):
                if self._stop.grace_is_over():
                    break
                if not self._stop.must_stop():
                    self._pool().want(max(queue.slots_needed(), slots_to_keep))
                    self._fill_slots()
                    self._close_ended()
                for slot, answer in self._pool().receive(_POLL_SECONDS):
                    self._take(slot, answer)
                    self._close_ended()
                if self._first_has_failed:
                    self._stop_if_all_fail()
                self._tick()
        finally:
            self._progress.close()
        return not queue.remaining()

    def _training(self) -> set[str]:
        return {trial.id for trial, _ in self._busy.values()}

    def _tick(self) -> None:
        self._state.wall_seconds = self._stop.seconds()
        self._writer.save_when_due(self._state)
        self._progress.show(self._training())

    def _fill_slots(self) -> None:
        for slot in self._pool().slots():
            if not (trial := self._queue.next_trial(self._training())):
                return
            self._send(slot, trial, self._store.start_request(trial))
            self._writer.changed(self._state)

    def _send(self, slot: str, trial: Trial, request: Request) -> None:
        self._busy[slot] = trial, len(trial.segments)
        self._pool().send(slot, request)

    def _take(self, slot: str, answer: WorkerResult | WorkerLost) -> None:
        trial, segments = self._busy.pop(slot)
        if isinstance(answer, WorkerLost):
            self._lose(trial, answer)
            return
        self._store.record_time(trial, answer)
        # The scheduler may have stopped or replaced the trial meanwhile.
        if trial.status != "running" or len(trial.segments) != segments:
            return
        if self._store.record_result(trial, answer):
            self._progress.evaluated(trial)
            self._queue.evaluated(trial)
        if answer.divergence:
            self._queue.end(trial, "diverged", Failure(answer.divergence))
        elif answer.failure and trial.status == "running":
            self._queue.end(trial, "failed", answer.failure)
        if self._queue.may_train(trial) and len(trial.segments) == segments:
            if not self._stop.must_stop():
                self._send(slot, trial, self._store.request(trial))
            elif not answer.checkpoint:
                self._send(slot, trial, SaveRequest(trial.id))
        if answer.checkpoint:
            self._crashes.pop(trial.id, None)
            self._store.trim_checkpoints(trial, self._queue.pinned_checkpoint(trial))
        if answer.checkpoint or answer.evaluation or answer.figures:
            self._writer.changed(self._state)

    def _lose(self, trial: Trial, lost: WorkerLost) -> None:
        if lost.counts_as_failure:
            self._crashes[trial.id] += 1
        if trial.status != "running":
            return
        if self._crashes[trial.id] < _CRASHES:
            logger.info(f"{trial.id} lost its worker and goes on from its last checkpoint: {lost.reason}")
        else:
            message = f"its worker died {_CRASHES} times in a row: {lost.reason}"
            self._queue.end(trial, "failed", Failure(message, signature="crash"))

    def _close_ended(self) -> None:
        while self._queue.newly_ended:
            self._close(self._queue.newly_ended.pop(0))

    def _close(self, trial: Trial) -> None:
        if trial.failure:
            self._store.show_traceback(trial.failure)
        self._first_has_failed |= trial.status == "failed" and trial in self._state.trials[:_FIRST_FAILURES]
        self._progress.ended(trial)
        self._store.close(trial)
        self._writer.changed(self._state)

    def _stop_if_all_fail(self) -> None:
        count = min(_FIRST_FAILURES, self._state.spec.trials)
        failures = [t.failure for t in self._state.trials[:count] if t.failure and t.status == "failed"]
        if len(failures) < count or len({failure.signature for failure in failures}) > 1:
            return
        if failures[0].is_input_error:
            raise InputError(failures[0].message)
        if count > 1:
            raise RunError(f"the first {count} trials failed with the same error: {failures[0].message}")

    def test_winner(self) -> None:
        """Draw the winner's figures and score it on the test split, once."""
        state, winner = self._state, self._state.winner()
        if not (winner and winner.weights) or state.test_result_of(winner):
            return
        if not (winner.best and (weights := self._writer.get(winner.weights))):
            return
        config = state.config_of(winner.best_segment)
        for _ in range(_CRASHES):
            answer = self._ask(TestRequest(winner.id, config, weights, winner.best.step))
            if not isinstance(answer, WorkerLost):
                break
        if isinstance(answer, WorkerResult):
            figures = self._store.figures(winner, answer)
            state.test_result = TestResult(winner.weights, answer.test, figures, answer.input_spec)
            if failure := answer.failure:
                logger.warning(f"the winner could not be tested.\n{failure.traceback or failure.message}")

    def _ask(self, request: TestRequest) -> WorkerResult | WorkerLost | None:
        """The answer of any one slot. None if interrupted."""
        asked = None
        while not self._stop.is_interrupted:
            pool = self._pool()
            pool.want(1)
            if asked is None and (asked := next(iter(pool.slots()), None)):
                pool.send(asked, request)
            for slot, answer in pool.receive(_POLL_SECONDS):
                if slot == asked:
                    return answer
        return None
