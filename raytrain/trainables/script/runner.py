"""Carries out requests by running a script. Its process lives on from one request to the next."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from raytrain.errors import Failure, one_line
from raytrain.formatting import duration
from raytrain.messages import (
    CheckRequest,
    StartRequest,
    StopRequest,
    TrainRequest,
    WorkerRequest,
    WorkerResult,
)
from raytrain.storage.retry import StorageError
from raytrain.trainables.protocol import Runner, Worker, Workload
from raytrain.trainables.script.attempt import Attempt
from raytrain.trainables.script.project import Project
from raytrain.trainables.script.script import GRACE_SECONDS, Script

# A turn takes this long while the script prints nothing.
_TURN_SECONDS = 0.1
# The driver waits only a little longer than the grace for a stopped script.
_SAVING_SECONDS = 5.0
# A first trial that has no score by then says why, rather than hours later at its end.
_PATIENCE_SECONDS = 120.0
DRY_RUN = "dry run"


@dataclass(frozen=True)
class ScriptWorkload(Workload):
    script: Script
    project: Project
    # This is `scaling.reuse_workers`.
    is_warm: bool = True

    preload, stop_seconds = __name__, GRACE_SECONDS

    def runner(self, worker: Worker) -> Runner:
        return ScriptRunner(worker, self)


class ScriptRunner:
    def __init__(self, worker: Worker, workload: ScriptWorkload) -> None:
        self._worker, self._workload = worker, workload
        self._attempt: Attempt | None = None
        self._timed_until = 0.0
        self._may_warn = False

    def work(self, request: WorkerRequest, result: WorkerResult) -> Iterator[None]:
        if isinstance(request, CheckRequest):
            result.found = request.check(self)
            return
        try:
            if isinstance(request, StartRequest):
                self._timed_until, own = time.monotonic(), self._workload
                self._attempt = Attempt(own.script, own.project, request, self._worker, own.is_warm)
                self._may_warn = request.trial_id in ("t000", DRY_RUN)
            assert self._attempt and isinstance(request, TrainRequest | StopRequest)
            if isinstance(request, StopRequest):
                yield from self._stop(self._attempt, result)
            else:
                yield from self._follow(self._attempt, request, result)
        except StorageError as error:
            result.storage_error = one_line(error)
        except Exception as error:
            result.fail(Failure.of(error), error)
            result.is_running = result.is_complete = False
        result.is_mistake_of_all = bool(result.failure and result.failure.is_input_error)
        if attempt := self._attempt:
            self._describe(attempt, result)

    def release(self) -> None:
        if attempt := self._attempt:
            self._attempt = None
            attempt.close()

    def _follow(self, attempt: Attempt, request: TrainRequest, result: WorkerResult) -> Iterator[None]:
        """Until there is an evaluation, or the time is up, or the script has ended and all is told."""
        deadline, reports = time.monotonic() + request.seconds, attempt.readings.reports
        # Reading comes first, since a scheduler must not stop a script that has ended.
        attempt.read(0)
        while not (_has_news(attempt) or attempt.process.exit or time.monotonic() > deadline):
            yield
            attempt.read(_TURN_SECONDS)
        result.is_running, result.amended = True, reports.amendment()
        if _has_news(attempt) and reports.evaluations:
            result.evaluation = reports.take()
        elif _has_news(attempt):
            result.divergence = reports.divergence
        elif ended := attempt.process.exit:
            result.is_running, result.is_interrupted = False, ended.is_interrupted
            failure = None if ended.is_interrupted else attempt.failure()
            setback = None if ended.is_interrupted else attempt.setback(failure)
            result.failure, result.is_io_error = setback or failure, bool(setback)
            result.is_complete = not (result.failure or ended.is_interrupted)
            result.weights = attempt.keep(may_continue=not result.failure)

    def _stop(self, attempt: Attempt, result: WorkerResult) -> Iterator[None]:
        # A pause follows a report, which is just when many scripts save. SIGTERM would tear that file.
        deadline = time.monotonic() + _SAVING_SECONDS
        while time.monotonic() < deadline and attempt.is_saving():
            yield
            attempt.read(_TURN_SECONDS)
        attempt.process.ask_to_stop()
        while not attempt.process.exit:
            yield
            attempt.read(_TURN_SECONDS)
        # Its files belong to the last report that it made before it stopped.
        while attempt.readings.reports.evaluations:
            result.evaluation = attempt.readings.reports.take()
        result.divergence = attempt.readings.reports.divergence
        result.weights = attempt.keep(may_continue=not result.divergence)

    def _describe(self, attempt: Attempt, result: WorkerResult) -> None:
        now, ended = time.monotonic(), attempt.process.exit
        result.step = result.evaluation.step if result.evaluation else attempt.readings.reports.step
        result.seconds, self._timed_until = {"compute": now - self._timed_until}, now
        result.peak_memory_bytes = ended.memory_bytes if ended else 0
        result.has_exited, result.program_pid = bool(ended), None if ended else attempt.process.pid()
        result.warnings += attempt.readings.reports.warnings
        attempt.readings.reports.warnings.clear()
        if self._may_warn and result.is_running and now - attempt.started > _PATIENCE_SECONDS:
            self._may_warn = False
            if not attempt.readings.reports.has_objective:
                why = "\n".join(filter(None, attempt.readings.why_incomplete()))
                result.warnings.append(
                    f"there is no score after {duration(_PATIENCE_SECONDS)}. So far, {why}"
                )


def _has_news(attempt: Attempt) -> bool:
    """What a script reports once raytrain has found fault with it does not count."""
    reports = attempt.readings.reports
    return bool(reports.evaluations or reports.divergence) and not attempt.fault
