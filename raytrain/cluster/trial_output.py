"""A worker's account of its trials, and what each one prints, kept apart also where they take turns."""

import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from typing import Any, TextIO

from raytrain.formatting import number, settings
from raytrain.state.messages import Request, StartRequest, TestRequest, WorkerResult
from raytrain.state.trial import RAW
from raytrain.trainables.protocol import Turns

# For one request. A loader process inherits the buffer, and never empties it.
_MAX_WRITES, _MAX_CHARACTERS = 10_000, 200_000
# The buffer of the trial whose turn it is.
_current: deque[str] | None = None


class _Tee:
    """A logging handler may keep this stream after the turn, so it does not belong to one trial."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        count = self._stream.write(text)
        if _current is not None:
            _current.append(text)
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def with_output(request: Request, turns: Turns, echo: bool) -> Turns:
    """The same turns, with the result's `output` filled in. `echo` prints the worker's own lines too."""
    written: deque[str] = deque(maxlen=_MAX_WRITES)

    def say(lines: Iterator[str]) -> None:
        for line in lines:
            written.append(f"{time.strftime('%H:%M:%S')} {request.trial_id} {line}\n")
            if echo:
                print(written[-1], end="", flush=True)

    say(_opening(request))
    with closing(turns):
        while not (result := _take_turn(turns, written)):
            yield
    say(_account(result))
    result.output = "".join(written)[-_MAX_CHARACTERS:]
    return result


def _take_turn(turns: Turns, written: deque[str]) -> WorkerResult | None:
    global _current
    streams = sys.stdout, sys.stderr
    tees = _Tee(sys.stdout), _Tee(sys.stderr)
    _current, (sys.stdout, sys.stderr) = written, tees
    try:
        return next(turns)
    except StopIteration as end:
        return end.value
    finally:
        # A stream that the user's code has set stays.
        sys.stdout = streams[0] if sys.stdout is tees[0] else sys.stdout
        sys.stderr = streams[1] if sys.stderr is tees[1] else sys.stderr
        _current = None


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
