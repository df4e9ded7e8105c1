"""The dry run of a script: one real trial, for as long as it takes to see that its score arrives."""

import time

from raytrain.config.trees import Tree
from raytrain.errors import Failure
from raytrain.formatting import counted, duration, number
from raytrain.messages import StartRequest, StopRequest, TrainRequest, WorkerRequest, WorkerResult
from raytrain.output import logger
from raytrain.state.objective import Objective
from raytrain.trainables.protocol import Measurement, Runner
from raytrain.trainables.script.runner import DRY_RUN

# The script is stopped after the first time if it has a score, and after the second in any case.
_ENOUGH_SECONDS, _MOST_SECONDS = 20.0, 123.0
_REQUEST_SECONDS = 0.1


def measure(config: Tree, objective: Objective, runner: Runner) -> Measurement | Failure:
    started, scores, once_seconds = time.monotonic(), [], 0.0
    request: WorkerRequest = StartRequest(DRY_RUN, _REQUEST_SECONDS, config=config)
    while (result := _answer(runner, request)).is_running:
        seconds = time.monotonic() - started
        # Until the script has a process, its parent is importing, which later trials do not wait for.
        once_seconds = once_seconds if result.program_pid or result.has_exited else seconds
        scores += [(result.evaluation, seconds)] if result.evaluation else []
        is_over = result.divergence or seconds > (_ENOUGH_SECONDS if scores else _MOST_SECONDS)
        request = StopRequest(DRY_RUN) if is_over else TrainRequest(DRY_RUN, _REQUEST_SECONDS)
    if result.failure:
        return result.failure
    seconds, found = time.monotonic() - started, f"no {objective.metric}"
    pace = None
    if scores:
        (first, after), count = scores[0], counted(len(scores), "time")
        found = f"{objective.metric} {count}, first {number(first.objective)} after {duration(after)}"
        last, until = scores[-1]
        pace = (until - after) / (last.number - first.number) if last.number > first.number else after
    how = "ended" if result.is_complete else "was stopped"
    line = f"Tried:  it {how} after {duration(seconds)}, and reported {found}"
    seconds -= once_seconds
    return Measurement([line], seconds, seconds, is_whole=result.is_complete, report_seconds=pace)


def _answer(runner: Runner, request: WorkerRequest) -> WorkerResult:
    for _ in runner.work(request, result := WorkerResult()):
        continue
    for warning in filter(None, [*result.warnings, result.divergence]):
        logger.warning(warning)
    return result
