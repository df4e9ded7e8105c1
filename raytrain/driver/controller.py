"""Keeps the slots of a pool busy with a queue's trials."""

import math
import time
from collections.abc import Callable
from functools import partial

from raytrain.cluster.pool import Pool, Silence, WorkerLost
from raytrain.driver.retries import TRIES, Retries
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.errors import Failure, InputError, RunError
from raytrain.formatting import duration
from raytrain.output import logger
from raytrain.reporting.progress import Progress
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.messages import Request, SaveRequest, TestRequest, WorkerResult
from raytrain.state.sweep_state import TestResult
from raytrain.state.trial import Trial

_POLL_SECONDS = 0.2
# A trial is named once it has been silent for this long. Slots are looked at once a second for that.
_SILENT_SECONDS, _WATCH_SECONDS = 120.0, 1.0
# With the time budget spent, the winner's test may take this long, and as long again as some evaluations.
_LATE_TEST_SECONDS, _LATE_TEST_EVALUATIONS = 60.0, 3
_FIRST_FAILURES = 3


class Controller:
    """The sweep's event loop: it hands trials to free slots, and passes their results on to the queue."""

    def __init__(
        self,
        store: TrialStore,
        stop: StopCondition,
        pool: Callable[[], Pool],
        timeout_seconds: float | None = None,
        reuse_workers: bool = True,
    ) -> None:
        """`pool` is first called when there is work, so a finished sweep starts no cluster."""
        self._store, self._stop, self._pool = store, stop, pool
        self._timeout_seconds, self._reuse_workers = timeout_seconds or math.inf, reuse_workers
        self._state, self._writer = store.state, store.writer
        self._progress = Progress(store.state)
        # The trial that each busy slot is on, and how many segments it had then.
        self._busy: dict[str, tuple[Trial, int]] = {}
        self._retries, self._next_watch = Retries(), 0.0
        self._named: set[str] = set()
        self._queue = TrialQueue([])
        # In this process: failures that an earlier one has reported must not bar the way for good.
        self._first_has_failed = False

    def train(self, queue: TrialQueue, slots_to_keep: int = 1) -> bool:
        """Train the queue's trials. Gives False if stopped early, once those under way have saved."""
        self._queue = queue
        try:
            while self._busy or (queue.remaining() and not self._stop.must_stop()):
                if self._stop.grace_is_over():
                    self._abandon()
                    break
                if not self._stop.must_stop():
                    self._pool().want(max(queue.slots_needed(), slots_to_keep))
                    self._fill_slots()
                    self._close_ended()
                for slot, answer in self._pool().receive(_POLL_SECONDS):
                    self._take(slot, answer)
                    self._close_ended()
                    if not (self._reuse_workers or slot in self._busy):
                        self._pool().replace(slot)
                if time.monotonic() > self._next_watch:
                    self._watch_silences()
                    self._close_ended()
                if self._first_has_failed:
                    self._stop_if_all_fail()
                self._tick()
            self._writer.flush_actions(self._state)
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
        is_retried = False
        if answer.divergence:
            self._queue.end(trial, "diverged", Failure(answer.divergence))
        elif answer.failure and trial.status == "running":
            is_retried = self._retry_or_fail(slot, trial, answer.failure, answer.is_io_error)
        if self._queue.may_train(trial) and len(trial.segments) == segments and not is_retried:
            if not self._stop.must_stop():
                self._send(slot, trial, self._store.request(trial))
            elif not answer.checkpoint:
                self._send(slot, trial, SaveRequest(trial.id))
        if not answer.failure and slot not in self._busy:
            self._retries.succeeded(slot)
        if answer.checkpoint:
            if not answer.failure:
                self._retries.progressed(trial.id)
            self._store.trim_checkpoints(trial, self._queue.pinned_checkpoint(trial))
        if answer.checkpoint or answer.evaluation or answer.figures:
            self._writer.changed(self._state)

    def _retry_or_fail(self, slot: str, trial: Trial, failure: Failure, is_io_error: bool) -> bool:
        """Gives True if the trial stays in the queue, to go on from its last checkpoint."""
        if self._retries.blames_worker(trial.id, slot, failure) and self._pool().replace(slot):
            logger.info(
                f"{trial.id} is tried again on a fresh worker, in case its own is to blame: {failure.message}"
            )
        elif is_io_error and self._retries.may_repeat(trial.id):
            logger.info(f"{trial.id} is tried again after an I/O error: {failure.message}")
        else:
            self._queue.end(trial, "failed", failure)
        return trial.status == "running"

    def _lose(self, trial: Trial, lost: WorkerLost) -> None:
        if trial.status != "running":
            return
        if not lost.counts_as_failure or self._retries.may_repeat(trial.id):
            logger.info(f"{trial.id} lost its worker and goes on from its last checkpoint: {lost.reason}")
        else:
            message = (
                f"its worker died {TRIES} times in a row: {lost.reason}. ray.log has what it printed last"
            )
            self._queue.end(trial, "failed", Failure(message, signature="crash"))

    def _watch_silences(self) -> None:
        """Name each trial that has long been silent, and fail those that are past the timeout."""
        self._next_watch = time.monotonic() + _WATCH_SECONDS
        for slot, silence in self._pool().silences().items():
            trial = self._busy[slot][0]
            if silence.seconds > self._timeout_seconds:
                if slot not in self._pool().silences():
                    # It has just gone with a neighbour's group, and its loss is on the way.
                    continue
                del self._busy[slot]
                self._pool().replace(slot)
                if trial.status == "running":
                    message = f"it was silent for over {duration(self._timeout_seconds)} (--trial-timeout)"
                    where = f"{trial.id} was last seen at:\n{silence.stack}" if silence.stack else ""
                    self._queue.end(trial, "failed", Failure(message, where, f"timeout {silence.stack}"))
            elif silence.seconds > _SILENT_SECONDS and trial.id not in self._named:
                self._named.add(trial.id)
                logger.warning(
                    f"{trial.id} {_described(silence)}\nIf it hangs, --trial-timeout would fail it"
                )

    def _abandon(self) -> None:
        """The grace period is over. These trials keep their last checkpoints."""
        for slot, silence in self._pool().silences().items():
            logger.warning(f"{self._busy.pop(slot)[0].id} did not stop in time. It {_described(silence)}")
            self._pool().replace(slot)

    def _close_ended(self) -> None:
        while self._queue.newly_ended:
            self._close(self._queue.newly_ended.pop(0))

    def _close(self, trial: Trial) -> None:
        self._first_has_failed |= trial.status == "failed" and trial in self._state.trials[:_FIRST_FAILURES]
        self._store.close(trial)
        self._writer.changed(self._state)
        if self._state.spec.is_sweep:
            # A trial that is printed as ended must survive a kill.
            self._writer.once_saved(partial(self._announce, trial))
        else:
            self._announce(trial)

    def _announce(self, trial: Trial) -> None:
        if trial.failure:
            self._store.show_traceback(trial.failure)
        self._progress.ended(trial)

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
        """Score the winner again in a clean state, also on the test split, and draw its figures. Once."""
        state, winner = self._state, self._state.winner()
        if not (winner and winner.weights) or state.test_result_of(winner):
            return
        if not (winner.best and (weights := self._writer.get(winner.weights))):
            return
        config = state.config_of(winner.best_segment)
        limit = self._timeout_seconds
        if self._stop.must_stop():
            each = winner.seconds.get("evaluation", 0) / len(winner.evaluations) + winner.seconds.get(
                "setup", 0
            )
            limit = min(limit, _LATE_TEST_SECONDS + _LATE_TEST_EVALUATIONS * each)
        checksum = self._store.data_checksum(winner.best_segment)
        for _ in range(TRIES):
            answer = self._ask(TestRequest(winner.id, config, weights, winner.best.step, checksum), limit)
            if not isinstance(answer, WorkerLost):
                break
        if isinstance(answer, WorkerResult):
            figures = self._store.figures(winner, answer)
            state.test_result = TestResult(
                winner.weights, answer.test, figures, answer.input_spec, answer.val
            )
            if failure := answer.failure:
                logger.warning(f"the winner could not be tested.\n{failure.traceback or failure.message}")

    def _ask(self, request: TestRequest, limit_seconds: float) -> WorkerResult | WorkerLost | None:
        """The answer of any one slot. None if interrupted, or if it takes over the limit."""
        asked, pool, started = None, self._pool(), time.monotonic()
        while not self._stop.is_interrupted:
            pool.want(1)
            if asked is None and (asked := next(iter(pool.slots()), None)):
                pool.send(asked, request)
            for slot, answer in pool.receive(_POLL_SECONDS):
                if slot == asked:
                    return answer
            # The wait for a worker counts only against the time budget.
            waited = time.monotonic() - started if self._stop.must_stop() else 0.0
            if (silence := pool.silences().get(asked or "", Silence(waited))).seconds > limit_seconds:
                logger.warning(f"the winner was not tested: its worker {_described(silence)}")
                break
        return None


def _described(silence: Silence) -> str:
    where = f", and was last seen at:\n{silence.stack}" if silence.stack else ""
    return f"has been silent for {duration(silence.seconds)}{where}"
