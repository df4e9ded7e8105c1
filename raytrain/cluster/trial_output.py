"""A worker's account of its trials, and what each one prints, kept apart also where they take turns."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any, TextIO

from raytrain.formatting import number, settings
from raytrain.state.messages import Request, StartRequest, TestRequest, WorkerResult
from raytrain.state.trial import RAW
from raytrain.state.trial_logs import Log
from raytrain.trainables.protocol import Turns

# Its `log` is that of the trial whose turn it is on this thread.
_turn = threading.local()


class _Tee:
    """A logging handler may keep this stream after the turn, so it does not belong to one trial."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        # The user's code may have wrapped an earlier one of these, which must not record the text again.
        log, _turn.log = getattr(_turn, "log", None), None
        try:
            count = self._stream.write(text)
        finally:
            _turn.log = log
        if log:
            log.write(text)
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def with_output(request: Request, turns: Turns, echo: bool) -> Turns:
    """The same turns, with the result's `output` filled in. `echo` prints the worker's own lines too."""
    log = Log()

    def say(lines: Iterator[str]) -> None:
        for line in lines:
            stamped = f"{time.strftime('%H:%M:%S')} {request.trial_id} {line}\n"
            log.end_line()
            log.write(stamped)
            if echo:
                print(stamped, end="", flush=True)

    say(_opening(request))
    with closing(turns):
        while not (result := _take_turn(turns, log)):
            yield
    say(_account(result))
    result.output = log.text()
    return result


def _take_turn(turns: Turns, log: Log) -> WorkerResult | None:
    streams = sys.stdout, sys.stderr
    tees = _Tee(sys.stdout), _Tee(sys.stderr)
    _turn.log, (sys.stdout, sys.stderr) = log, tees
    try:
        return next(turns)
    except StopIteration as end:
        return end.value
    finally:
        # A stream that the user's code has set stays.
        sys.stdout = streams[0] if sys.stdout is tees[0] else sys.stdout
        sys.stderr = streams[1] if sys.stderr is tees[1] else sys.stderr
        _turn.log = None


def _opening(request: Request) -> Iterator[str]:
    if isinstance(request, StartRequest):
        verb = "goes on from a checkpoint" if request.checkpoint else "starts"
        yield f"{verb}: {settings(request.params)}" if request.params else verb
    elif isinstance(request, TestRequest):
        yield "is scored again in a clean state"


def _account(result: WorkerResult) -> Iterator[str]:
    total = f"/{result.total_steps}" if result.total_steps else ""
    for point in result.log_points:
        yield f"step {point.step}{total}: {point}"
    if evaluation := result.evaluation:
        scores = ", ".join(f"{name} {number(value)}" for name, value in evaluation.metrics.items())
        weights = "" if list(evaluation.scores) == [RAW] else f" with {evaluation.weights} weights"
        yield f"step {evaluation.step}{total} scores {scores}{weights}"
    if trouble := result.divergence or (result.failure and result.failure.message):
        yield f"step {result.step}{total} went wrong: {trouble}"
