"""The dry run of a script: one real trial, for as long as it takes to see that its score arrives."""

import math
import time

from raytrain.cluster.pack import Pack
from raytrain.config.trees import flatten, nest
from raytrain.driver.jobs import SweepJob
from raytrain.driver.options import Options
from raytrain.errors import InputError, RunError
from raytrain.formatting import counted, duration, number, settings
from raytrain.output import logger
from raytrain.state.messages import Request, StartRequest, StopRequest, TrainRequest, WorkerResult
from raytrain.trainables.protocol import Runner
from raytrain.trainables.script.runner import DRY_RUN

# It is stopped after this long with a score, or this long without one.
_ENOUGH_SECONDS, _MOST_SECONDS = 20.0, 123.0


def script_quote(job: SweepJob, options: Options, slots: int) -> list[str]:
    space, metric = job.space, job.spec.objective.metric
    middle = space.at([0.5] * len(space.dimensions))
    segment = space.baseline() if job.trainable.has_baseline else space.segment(middle)
    logger.info(f"Trying the script on this machine, with {settings(segment.params) or 'its own values'}")
    runner, started, scores = job.trainable.local_runner(), time.monotonic(), []
    warnings: list[str] = []
    request: Request = StartRequest(DRY_RUN, 1.0, config=nest(flatten(job.spec.config) | segment.values))
    try:
        while (result := _answer(runner, request)).script and result.script.is_open:
            seconds = time.monotonic() - started
            scores += [(result.evaluation.objective, seconds)] if result.evaluation else []
            is_over = result.divergence or seconds > (_ENOUGH_SECONDS if scores else _MOST_SECONDS)
            request = StopRequest(DRY_RUN) if is_over else TrainRequest(DRY_RUN, 1.0)
            warnings += [*result.warnings, *filter(None, [result.divergence])]
    finally:
        runner.release()
    for warning in dict.fromkeys(warnings + result.warnings):
        logger.warning(warning)
    if failure := result.failure:
        raise (InputError if failure.is_input_error else RunError)(failure.in_full)
    seconds, is_complete = time.monotonic() - started, result.script and result.script.is_complete
    found = f"no {metric}"
    if scores:
        (first, after), count = scores[0], counted(len(scores), "time")
        found = f"{metric} {count}, first {number(first)} after {duration(after)}"
    total = min(
        seconds * math.ceil((job.spec.trials + options.extra_trainings) / slots),
        options.budget_seconds or math.inf,
    )
    how, bound = ("ended", "about") if is_complete else ("was stopped", "more than")
    return [
        f"Tried:  it {how} after {duration(seconds)}, and reported {found}",
        f"Time:   {bound} {duration(total)} if no trial is stopped early, {slots} at a time",
    ]


def _answer(runner: Runner, request: Request) -> WorkerResult:
    pack = Pack()
    pack.add("slot", runner.turns(request))
    while not (result := pack.advance()):
        continue
    return result
