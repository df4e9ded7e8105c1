"""Keeps the slots of a pool busy with a queue's trials."""

import math
import time
from collections.abc import Callable
from functools import partial

from raytrain.cluster.pool import POLL_SECONDS, SILENT_SECONDS, Pool, WorkerLost
from raytrain.driver.pack_limit import PackLimit
from raytrain.driver.retries import TRIES_AFTER_DEATHS, Retries
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.errors import Failure, InputError, RunError
from raytrain.formatting import duration
from raytrain.output import logger
from raytrain.reporting.progress import Progress
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.messages import Request, SaveRequest, ScriptStatus, WorkerResult
from raytrain.state.trial import Trial

_WATCH_SECONDS = 1.0
# The wall time is saved this often, also while no trial has news.
_CLOCK_SECONDS = 15
_FIRST_FAILURES = 3


class Controller:
    """The sweep's event loop: it hands trials to free slots, and passes their results on to the queue."""

    def __init__(
        self,
        store: TrialStore,
        stop: StopCondition,
        pool: Callable[[], Pool],
        timeout_seconds: float = math.inf,
        reuse_workers: bool = True,
        pack_size: int | None = 1,
    ) -> None:
        """`pool` is first called when there is work, so a finished sweep starts no cluster."""
        self._store, self._stop, self._pool = store, stop, pool
        self._timeout_seconds, self._reuse_workers = timeout_seconds, reuse_workers
        self._state, self._writer = store.state, store.writer
        self._progress = Progress(store.state)
        # The trial that each busy slot is on, and how many segments it had then.
        self._busy: dict[str, tuple[Trial, int]] = {}
        self._training: set[str] = set()
        self._retries, self._next_watch = Retries(), 0.0
        self._pack_limit = PackLimit(pack_size)
        self._has_results = False
        self._named: set[str] = set()
        self._queue = TrialQueue([])
        # In this process: failures that an earlier one has reported must not bar the way for good.
        self._first_has_failed = False

    def train(self, queue: TrialQueue, slots_to_keep: int = 1) -> bool:
        """Train the queue's trials. Gives False if stopped early, once those under way have saved."""
        self._queue = queue
        queue.is_packed = lambda: self._pack_limit.current() > 1
        # The trials of a pack share their worker's time.
        queue.seconds_left = lambda: self._stop.seconds_left() / self._pack_limit.current()
        try:
            while self._busy or (queue.remaining() and not self._stop.must_stop()):
                if self._stop.grace_is_over():
                    self._abandon()
                    break
                if not self._stop.must_stop():
                    self._pool().want(max(queue.slots_needed(), slots_to_keep), self._pack_limit.current())
                    self._fill_slots()
                    self._close_ended()
                else:
                    for slot in self._busy:
                        self._pool().halt(slot)
                for slot, answer in self._pool().receive(POLL_SECONDS):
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
            self._state.in_training = []
            self._progress.close()
        return not queue.remaining()

    def _tick(self) -> None:
        now = self._stop.seconds()
        if not self._has_results:
            self._state.idle_seconds += now - self._state.wall_seconds
        if now // _CLOCK_SECONDS != self._state.wall_seconds // _CLOCK_SECONDS:
            self._writer.changed()
        self._state.wall_seconds, self._state.in_training = now, list(self._training)
        self._writer.save_when_due(self._state)
        self._progress.show()

    def _fill_slots(self) -> None:
        for slot in self._pool().slots():
            barred = self._queue.unfinished.keys() & self._pool().barred(slot)
            if trial := self._queue.next_trial(self._training | barred if barred else self._training):
                self._start(slot, trial)
            elif not barred:
                return

    def _start(self, slot: str, trial: Trial) -> None:
        self._send(slot, trial, self._store.start_request(trial, self._queue.wait_at(trial)))
        self._writer.changed()

    def _send(self, slot: str, trial: Trial, request: Request) -> None:
        self._busy[slot] = trial, len(trial.segments)
        self._training.add(trial.id)
        self._pool().send(slot, request)

    def _free(self, slot: str) -> Trial:
        trial, _ = self._busy.pop(slot)
        self._training.remove(trial.id)
        return trial

    def _take(self, slot: str, answer: WorkerResult | WorkerLost) -> None:
        if isinstance(answer, WorkerLost):
            self._lose(self._free(slot), answer)
            return
        trial, segments = self._busy[slot]
        self._has_results = True
        self._store.receive(answer)
        if self._state.spec.is_sweep:
            self._pack_limit.measured(answer.pack_size)
        self._store.record_time(trial, answer)
        self._store.record_output(trial, answer)
        if not answer.goes_on:
            self._free(slot)
        # The scheduler may have stopped or replaced the trial meanwhile.
        is_current = trial.status == "running" and len(trial.segments) == segments
        if is_current and answer.damaged_file:
            self._store.drop_damaged(trial, answer.damaged_file)
            if not self._stop.must_stop():
                self._start(slot, trial)
            return
        if answer.restart_with:
            self._store.restart_with(trial, answer.restart_with)
            return
        may_go_on = is_current and self._record(slot, trial, answer) and len(trial.segments) == segments
        if answer.goes_on:
            if not may_go_on:
                self._pool().halt(slot)
        elif may_go_on and not self._stop.must_stop():
            self._send(slot, trial, self._store.request(trial, self._queue.wait_at(trial)))
        elif answer.script and answer.script.is_open:
            self._send(slot, trial, self._store.stop_request(trial))
        elif may_go_on and not answer.checkpoint:
            self._send(slot, trial, SaveRequest(trial.id))
        elif is_current and not answer.failure:
            self._retries.succeeded(slot, answer.node)

    def _record(self, slot: str, trial: Trial, result: WorkerResult) -> bool:
        """Gives True if the trial can go on where it is."""
        if self._store.record_result(trial, result):
            self._writer.changed()
            self._progress.evaluated(trial)
            self._queue.evaluated(trial, may_stop=not (result.script and result.script.has_exited))
        if result.divergence:
            self._queue.end(trial, "diverged", Failure(result.divergence))
        elif result.failure and trial.status == "running":
            self._retry_or_fail(slot, trial, result.failure, result)
        if result.checkpoint:
            if not result.failure:
                self._retries.progressed(trial.id)
            self._store.trim_checkpoints(trial, self._queue.pinned_checkpoint(trial))
        if result.script and not self._follow_script(trial, result.script):
            return False
        return self._queue.may_train(trial) and not result.failure

    def _follow_script(self, trial: Trial, script: ScriptStatus) -> bool:
        """Gives True if it has more to tell."""
        if trial.status == "running" and script.is_complete:
            trial.total_steps = trial.step
            self._queue.end(trial, "completed")
        elif trial.status == "running" and script.silent_seconds > self._timeout_seconds:
            self._queue.end(trial, "failed", Failure(self._timeout_text, signature="timeout"))
        return script.is_open

    @property
    def _timeout_text(self) -> str:
        return f"it was silent for over {duration(self._timeout_seconds)} (--trial-timeout)"

    def _retry_or_fail(self, slot: str, trial: Trial, failure: Failure, result: WorkerResult) -> None:
        """A trial that stays in the queue goes on from its last checkpoint."""
        # A script has had a fresh process already.
        if (
            not result.script
            and self._retries.blames_worker(trial.id, slot, failure)
            and self._pool().replace(slot)
        ):
            logger.info(
                f"{trial.id} is tried again on a fresh worker, in case its own is to blame: {failure.message}"
            )
        elif result.is_io_error and self._retries.may_repeat(trial.id):
            logger.info(f"{trial.id} is tried again after an I/O error: {failure.message}")
        else:
            self._move_or_fail(trial, result.node, failure)

    def _move_or_fail(self, trial: Trial, node: str, failure: Failure) -> None:
        if self._retries.blames_node(trial.id, node, failure) and self._pool().avoid(node):
            logger.info(f"{trial.id} is tried again on another node: {failure.message}")
            return
        for blamed in self._retries.give_up(trial.id, failure):
            self._pool().admit(blamed)
        self._queue.end(trial, "failed", failure)

    def _lose(self, trial: Trial, lost: WorkerLost) -> None:
        if trial.status != "running":
            return
        if lost.pack_limit:
            self._pack_limit.lower(trial, lost)
        elif not lost.counts_as_failure or self._retries.may_repeat(trial.id, TRIES_AFTER_DEATHS):
            logger.info(f"{trial.id} lost its worker and goes on from its last checkpoint: {lost.reason}")
        else:
            deaths = f"its worker died {TRIES_AFTER_DEATHS} times in a row: {lost.reason}"
            message = f"{deaths}. ray.log has what it printed last"
            self._move_or_fail(trial, lost.node, Failure(message, signature="crash"))

    def _watch_silences(self) -> None:
        """Name each trial that has long been silent, and fail those that are past the timeout."""
        self._next_watch = time.monotonic() + _WATCH_SECONDS
        for slot, silence in self._pool().silences().items():
            trial = self._busy[slot][0]
            if silence.seconds > self._timeout_seconds:
                if slot not in self._pool().silences():
                    # It has just gone with a neighbour's group, and its loss is on the way.
                    continue
                self._free(slot)
                self._pool().replace(slot)
                message = self._timeout_text
                if silence.neighbours:
                    self._lose(trial, WorkerLost(message, counts_as_failure=False, pack_limit=1))
                elif trial.status == "running":
                    where = f"{trial.id} was last seen at:\n{silence.stack}" if silence.stack else ""
                    self._queue.end(trial, "failed", Failure(message, where, f"timeout {silence.stack}"))
            elif silence.seconds > SILENT_SECONDS and trial.id not in self._named:
                self._named.add(trial.id)
                logger.warning(f"{trial.id} {silence}\nIf it hangs, --trial-timeout would fail it")

    def _abandon(self) -> None:
        """The grace period is over. These trials keep their last checkpoints."""
        for slot, silence in self._pool().silences().items():
            logger.warning(f"{self._free(slot).id} did not stop in time. It {silence}")
            self._pool().replace(slot)

    def _close_ended(self) -> None:
        for trial in list(self._queue.newly_ended):
            # The files of a stopped script are still to come.
            if not (self._state.spec.script and trial.id in self._training):
                self._queue.newly_ended.remove(trial)
                self._close(trial)

    def _close(self, trial: Trial) -> None:
        self._first_has_failed |= trial.status == "failed" and trial in self._state.trials[:_FIRST_FAILURES]
        self._store.close(trial)
        self._writer.changed()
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
        # A script may take hours to show the same mistake again.
        mistake = next((failure for failure in failures if failure.is_input_error), None)
        if mistake and self._state.spec.script and not any(trial.evaluations for trial in self._state.trials):
            raise InputError(mistake.in_full)
        if len(failures) < count or len({failure.signature for failure in failures}) > 1:
            return
        if failures[0].is_input_error:
            raise InputError(failures[0].in_full)
        if count > 1:
            messages = list(dict.fromkeys(failure.message for failure in failures))
            how = "at the same place" if messages[1:] else "with the same error"
            raise RunError(f"the first {count} trials failed {how}: {'; '.join(messages)}")
