"""Keeps the slots of a pool busy with a queue's trials."""

from collections.abc import Callable
from functools import partial

from raytrain.cluster.pack_limit import PackLimit
from raytrain.cluster.pool import POLL_SECONDS, Pool
from raytrain.driver.averaging import AveragingQueue
from raytrain.driver.checks import PauseCheck
from raytrain.driver.recorder import Recorder
from raytrain.driver.retries import TRIES_AFTER_DEATHS, Retries
from raytrain.driver.steering import Steering
from raytrain.errors import Failure, InputError, RunError
from raytrain.messages import Answer, End, Halt, Stalled, StopRequest, WorkerLost, WorkerResult
from raytrain.output import logger
from raytrain.reporting.progress import Progress
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.spec import proxy_name
from raytrain.state.trial import Trial
from raytrain.stopping import StopCondition

# The wall time is saved this often, also while no trial has news.
_CLOCK_SECONDS = 15
# A sweep ends if so many of a size's first trials fail, or so many of a proxy's have no score.
_FIRST_FAILURES, _FIRST_UNSCORED = 3, 9
# A signal to the whole job reaches the driver within this time of reaching a script.
_SIGNAL_SECONDS = 2.0
# Killing a trial of a pack sets the others back, so one that was stopped gets this much longer to answer.
_PACK_GRACE_SECONDS = 120.0


class Controller:
    """The sweep's event loop: it hands trials to free slots, and passes their results on to the queue."""

    def __init__(
        self,
        recorder: Recorder,
        stop: StopCondition,
        pool: Callable[[], Pool],
        pack_size: int | None = 1,
        pause_check: PauseCheck | None = None,
        steering: Steering | None = None,
    ) -> None:
        """`pool` is first called when there is work, so a finished sweep starts no cluster."""
        self._recorder, self._stop, self._pool = recorder, stop, pool
        self._state, self._writer = recorder.state, recorder.writer
        self._progress = Progress(recorder.state)
        # The trial that each busy slot is on, and how many segments it had then.
        self._busy: dict[str, tuple[Trial, int]] = {}
        # The busy slots that have been sent a `StopRequest`.
        self._stopping: set[str] = set()
        # Each slot whose trial the user has stopped maps to the time at which that is killed.
        self._steering, self._deadlines = steering, dict[str, float]()
        self._no_start_until = 0.0
        self._retries = Retries()
        # The check runs in a slot of its own, beside the first trials.
        self._pause_check, self._checking_slot = pause_check, ""
        self._pack_limit = PackLimit(pack_size)
        self._has_results = False
        self._named: set[str] = set()
        self._queue = TrialQueue([])
        # Only a failure during this command counts, so that earlier failures do not bar a resume.
        self._failures: list[Trial] = []
        self._mistake: Failure | None = None

    def train(self, queue: TrialQueue, slots_to_keep: int = 1) -> bool:
        """Train the queue's trials. Gives False if it is stopped early or gives way to an added trial."""
        queue.is_packed = lambda: self._pack_limit.current() > 1
        # The trials of a pack share their worker's time.
        queue.seconds_left = lambda: self._stop.seconds_left() / self._pack_limit.current()
        self._queue, spec = queue, self._state.spec
        if spec.average_over:
            self._queue = AveragingQueue(queue, spec, self._recorder.trainable, self._busy_trials)
        try:
            while self._steer(queue) or self._busy:
                if self._stop.grace_is_over():
                    self._abandon()
                    break
                if self._stop.must_stop():
                    for slot in self._busy:
                        self._pool().send(slot, Halt())
                elif not self._must_give_way(queue):
                    slots = max(self._queue.slots_needed(), slots_to_keep)
                    self._pool().want(slots, self._pack_limit.current())
                    self._fill_slots()
                    self._close_ended()
                for slot, answer in self._pool().receive(POLL_SECONDS):
                    if slot == self._checking_slot:
                        self._take_check(answer)
                    elif slot in self._busy:
                        self._take(slot, answer)
                        self._close_ended()
                while self._failures:
                    self._stop_if_all_fail(self._failures.pop())
                self._tick()
            self._end_check()
            self._writer.flush_actions(self._state)
        finally:
            self._state.in_training = []
            self._progress.close()
        return not (queue.remaining() or self._must_give_way(queue))

    def _steer(self, queue: TrialQueue) -> bool:
        """Carry out the user's requests. Gives True if the queue then has trials that may start."""
        if self._steering and self._steering.carry_out(queue):
            grace = self._stop.grace_seconds + _PACK_GRACE_SECONDS * self._pack_limit.is_shared()
            for slot, (trial, _) in self._busy.items():
                if trial.id in self._state.stopped:
                    self._deadlines.setdefault(slot, self._stop.seconds() + grace)
            self._close_ended()
        # A trial may have been stopped because it hangs.
        for slot in [slot for slot, deadline in self._deadlines.items() if deadline < self._stop.seconds()]:
            logger.warning(f"{self._free(slot).id} did not stop in time, and is killed")
            self._close_ended()
        return bool(queue.remaining()) and not (self._stop.must_stop() or self._must_give_way(queue))

    def _must_give_way(self, queue: TrialQueue) -> bool:
        return bool(self._steering and self._steering.goes_before(queue))

    def _busy_trials(self) -> list[Trial]:
        return [trial for trial, _ in self._busy.values()]

    @property
    def _training(self) -> set[str]:
        """Several slots may be on the runs of one trial."""
        return {trial.id for trial in self._busy_trials()}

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
        if self._stop.seconds() < self._no_start_until:
            return
        for slot in self._pool().slots():
            check = self._pause_check and self._pause_check.request
            if check and not self._checking_slot:
                self._checking_slot = slot
                self._pool().send(slot, check)
                continue
            # No trial goes on from a checkpoint before that is known to be right.
            if not (trial := self._queue.next_trial(self._training)) or (check and trial.checkpoints):
                return
            request = self._recorder.start_request(trial, self._queue.wait_at(trial))
            request.is_packed = self._pack_limit.is_shared()
            self._busy[slot] = trial, len(trial.segments)
            self._pool().send(slot, request)
            self._writer.changed()

    def _take_check(self, answer: Answer) -> None:
        if isinstance(answer, Stalled):
            logger.warning(f"a check of the baseline {answer}\nIf it hangs, --trial-timeout would end it")
        elif self._pause_check:
            self._end_check()
            self._pause_check.take(answer)

    def _end_check(self) -> None:
        if slot := self._checking_slot:
            self._checking_slot = ""
            self._pool().send(slot, End())

    def _free(self, slot: str) -> Trial:
        trial, _ = self._busy.pop(slot)
        self._stopping.discard(slot)
        self._deadlines.pop(slot, None)
        self._pool().send(slot, End())
        return trial

    def _take(self, slot: str, answer: Answer) -> None:
        trial = self._busy[slot][0]
        if isinstance(answer, Stalled):
            if trial.id not in self._named:
                self._named.add(trial.id)
                logger.warning(f"{trial.id} {answer}\nIf it hangs, --trial-timeout would fail it")
        elif isinstance(answer, WorkerLost):
            self._recorder.record_loss(trial, answer)
            self._lose(self._free(slot), answer)
        else:
            self._take_result(slot, answer)

    def _take_result(self, slot: str, result: WorkerResult) -> None:
        (trial, segments), pool = self._busy[slot], self._pool()
        self._has_results = True
        self._recorder.receive(result)
        if self._state.spec.is_sweep:
            self._pack_limit.measured(result.pack_size)
        self._recorder.record_time(trial, result)
        self._recorder.record_output(trial, result)
        # The scheduler may have stopped or replaced the trial meanwhile.
        is_current = trial.status == "running" and len(trial.segments) == segments
        # How a script exits after a signal says nothing of its trial.
        is_cut_short = result.is_interrupted or (slot in self._stopping and result.has_exited)
        if is_current and not is_cut_short:
            may_go_on = self._record(trial, result) and len(trial.segments) == segments
        else:
            self._recorder.record_unheard(trial, result)
            if result.divergence and result.has_exited:
                self._queue.diverged_late(trial, Failure(result.divergence))
            may_go_on = False
        # A script that has exited costs nothing more, and its files belong to its last reports.
        has_more_to_tell = result.has_exited and result.is_running and not result.divergence
        if result.goes_on:
            if not (may_go_on or has_more_to_tell):
                pool.send(slot, Halt())
        elif has_more_to_tell or (may_go_on and not self._stop.must_stop()):
            pool.send(slot, self._recorder.request(trial, self._queue.wait_at(trial)))
        elif result.is_running or (may_go_on and not result.checkpoint):
            self._stopping.add(slot)
            pool.send(slot, StopRequest(trial.id))
        elif result.is_interrupted and not self._stop.must_stop():
            self._no_start_until = self._stop.seconds() + _SIGNAL_SECONDS
            self._lose(self._free(slot), WorkerLost("it got SIGTERM", True, result.node))
        else:
            self._free(slot)
            if is_current and not result.failure:
                self._retries.succeeded(result.node)

    def _record(self, trial: Trial, result: WorkerResult) -> bool:
        """Gives True if the trial can go on where it is."""
        if result.damaged_file:
            self._recorder.drop_damaged(trial, result.damaged_file)
            return False
        if result.restart_with:
            self._recorder.restart_with(trial, result.restart_with)
            return False
        if is_new := self._recorder.record_result(trial, result):
            self._writer.changed()
            self._progress.evaluated(trial)
            self._queue.evaluated(trial, may_stop=not result.has_exited)
        if result.divergence:
            self._queue.end(trial, "diverged", Failure(result.divergence))
        elif result.failure and trial.status == "running":
            self._retry_or_fail(trial, result.failure, result)
        elif result.is_complete and trial.status == "running":
            trial.total_steps = trial.step
            self._queue.end(trial, "completed")
        if (result.checkpoint or (is_new and result.is_running)) and not result.failure:
            self._retries.saved(trial)
        if result.checkpoint:
            self._recorder.trim_checkpoints(trial, self._queue.pinned_checkpoint(trial))
        return result.can_go_on and self._queue.may_train(trial) and not result.failure

    def _retry_or_fail(self, trial: Trial, failure: Failure, result: WorkerResult) -> None:
        """A trial that stays in the queue goes on from its last checkpoint."""
        if result.is_io_error and self._retries.may_repeat(trial):
            logger.info(f"{trial.id} is tried again: {failure.message}")
            return
        self._move_or_fail(trial, result.node, failure)
        if result.is_mistake_of_all and trial.status == "failed":
            self._mistake = self._mistake or failure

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
        elif lost.is_timeout:
            self._queue.end(trial, "failed", _failure(trial, lost.reason, lost, "timeout"))
        elif not lost.counts_as_failure or self._retries.may_repeat(trial, TRIES_AFTER_DEATHS):
            logger.info(f"{trial.id} is tried again: {lost.reason}")
        else:
            message = f"{TRIES_AFTER_DEATHS} times in a row, {lost.reason}"
            self._move_or_fail(trial, lost.node, _failure(trial, message, lost, "crash"))

    def _abandon(self) -> None:
        """The grace period is over. These trials keep their last checkpoints."""
        for slot, reason in self._pool().abandon(list(self._busy)).items():
            logger.warning(f"{self._free(slot).id} did not stop in time: {reason}")
        self._close_ended()

    def _close_ended(self) -> None:
        for trial in list(self._queue.newly_ended):
            # The end of its log, and any files that it saves as it stops, are still to come.
            if trial.id not in self._training:
                self._queue.newly_ended.remove(trial)
                self._close(trial)

    def _close(self, trial: Trial) -> None:
        if trial.failure and trial in self._state.at_size(trial.proxy)[:_FIRST_UNSCORED]:
            self._failures.append(trial)
        self._recorder.close(trial)
        self._writer.changed()
        if self._state.spec.is_sweep:
            # A trial that is printed as ended must survive a kill.
            self._writer.once_saved(partial(self._announce, trial))
        else:
            self._announce(trial)

    def _announce(self, trial: Trial) -> None:
        if trial.failure:
            self._recorder.show_traceback(trial.failure)
        self._progress.ended(trial)

    def _stop_if_all_fail(self, failed: Trial) -> None:
        trials, count = self._state.at_size(failed.proxy), min(_FIRST_FAILURES, self._state.spec.trials)
        proxy = "" if failed.proxy is None else proxy_name(self._state.spec.proxies[failed.proxy])
        if self._mistake and not any(trial.evaluations for trial in self._state.trials):
            raise InputError(f"{proxy}: " * bool(proxy) + self._mistake.in_full)
        failures = [t.failure for t in trials[:count] if t.failure and t.status == "failed"]
        if proxy and failed.failure:
            # Its errors may differ, and the full size would still learn nothing from it.
            count = count if len(failures) == count else _FIRST_UNSCORED
            if failed in trials[:count] and sum(bool(t.failure) for t in trials[:count]) == count:
                raise RunError(
                    f"the first {count} trials of {proxy} have no score, such as {failed.id}: "
                    f"{failed.failure.message}. Change that proxy or leave it out, and resume the sweep"
                )
            return
        if failed.status != "failed" or failed not in trials[:count]:
            return
        if len(failures) < count or len({failure.signature for failure in failures}) > 1:
            return
        if failures[0].is_input_error:
            raise InputError(failures[0].in_full)
        if count > 1:
            messages = list(dict.fromkeys(failure.message for failure in failures))
            how = "at the same place" if messages[1:] else "with the same error"
            which = "full-size trials" if self._state.spec.proxies else "trials"
            raise RunError(f"the first {count} {which} failed {how}: {'; '.join(messages)}")


def _failure(trial: Trial, message: str, lost: WorkerLost, kind: str) -> Failure:
    where = f"{trial.id} was last seen at:\n{lost.stack}" if lost.stack else ""
    return Failure(message, where, f"{kind} {lost.stack}")
