"""Carries out requests by running a script. Its process lives on from one request to the next."""

import time
from collections.abc import Iterator
from weakref import WeakSet

from raytrain.errors import Failure
from raytrain.formatting import duration
from raytrain.state.messages import (
    Request,
    ScriptStatus,
    StartRequest,
    StopRequest,
    TrainRequest,
    WorkerResult,
)
from raytrain.trainables.protocol import Turns, Worker
from raytrain.trainables.script.attempt import Attempt
from raytrain.trainables.script.script import Script

# How long a round of turns takes while no script prints.
_ROUND_SECONDS = 0.1
_LOG_SECONDS = 2.0
# A first trial that has no score by then says why, rather than hours later at its end.
_PATIENCE_SECONDS = 120.0
DRY_RUN = "dry run"
_attempts: WeakSet[Attempt] = WeakSet()


class ScriptRunner:
    def __init__(self, worker: Worker, script: Script) -> None:
        self._worker, self._script = worker, script
        self._attempt: Attempt | None = None
        self._timed_until = self._next_log = 0.0
        self._may_warn = False

    def turns(self, request: Request) -> Turns:
        status = ScriptStatus()
        result = WorkerResult(script=status)
        try:
            if isinstance(request, StartRequest):
                self._start(request)
            assert self._attempt and isinstance(request, TrainRequest | StopRequest)
            if isinstance(request, StopRequest):
                yield from self._stop(self._attempt, request, result)
            else:
                yield from self._follow(self._attempt, request, result, status)
        except Exception as error:
            result.failure, result.is_io_error = Failure.of(error), isinstance(error, OSError)
            status.is_open = status.is_complete = False
        if attempt := self._attempt:
            self._describe(attempt, result, status)
        if not status.is_open:
            self.release()
        return result

    def release(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            _attempts.discard(attempt)
            attempt.close()

    def _start(self, request: StartRequest) -> None:
        self.release()
        self._attempt = Attempt(self._script, request.config, self._worker)
        _attempts.add(self._attempt)
        self._timed_until, self._may_warn = time.monotonic(), request.trial_id in ("t000", DRY_RUN)

    def _follow(
        self, attempt: Attempt, request: TrainRequest, result: WorkerResult, status: ScriptStatus
    ) -> Iterator[None]:
        """Until there is an evaluation, or the time is up, or the script has ended and all is told."""
        deadline, reports = time.monotonic() + request.seconds, attempt.reports
        # Reading comes first, since a scheduler must not stop a script that has ended.
        attempt.read(0)
        while not (
            reports.evaluations or reports.divergence or attempt.process.exit or time.monotonic() > deadline
        ):
            yield
            attempt.read(_ROUND_SECONDS / len(_attempts))
        status.is_open, status.amended = True, reports.amendment()
        if reports.has_objective and (mistake := attempt.unread_keys()):
            result.failure, status.is_open = mistake, False
        elif reports.evaluations:
            result.evaluation = reports.take()
        elif reports.divergence:
            result.divergence = reports.divergence
        elif attempt.process.exit:
            result.failure, status.is_open = attempt.failure(), False
            status.is_complete = not result.failure
            if status.is_complete and request.save_at_end:
                result.weights = attempt.archive()

    def _stop(self, attempt: Attempt, request: StopRequest, result: WorkerResult) -> Iterator[None]:
        attempt.process.ask_to_stop()
        while not attempt.process.exit:
            yield
            attempt.read(_ROUND_SECONDS / len(_attempts))
        if request.wants_files:
            result.weights = attempt.archive()

    def _describe(self, attempt: Attempt, result: WorkerResult, status: ScriptStatus) -> None:
        now, ended = time.monotonic(), attempt.process.exit
        result.step = result.evaluation.step if result.evaluation else attempt.reports.step
        result.seconds, self._timed_until = {"compute": now - self._timed_until}, now
        result.peak_memory_bytes = ended.memory_bytes if ended else 0
        status.has_exited, status.silent_seconds = bool(ended), 0.0 if ended else now - attempt.heard_at
        if not status.is_open or (attempt.log.is_new and now > self._next_log):
            status.log, self._next_log = attempt.log_text(), now + _LOG_SECONDS
        result.warnings += attempt.reports.warnings
        attempt.reports.warnings.clear()
        if self._may_warn and status.is_open and now - attempt.started > _PATIENCE_SECONDS:
            self._may_warn = False
            if not attempt.reports.has_objective:
                why = "\n".join(filter(None, attempt.why_incomplete()))
                result.warnings.append(
                    f"there is no score after {duration(_PATIENCE_SECONDS)}. So far, {why}"
                )
