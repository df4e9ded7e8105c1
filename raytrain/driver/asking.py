"""Having any one slot answer a request that belongs to no trial's training."""

import math
import time

from raytrain.cluster.pool import POLL_SECONDS, SILENT_SECONDS, Pool, Silence, WorkerLost
from raytrain.driver.retries import TRIES
from raytrain.driver.stopping import StopCondition
from raytrain.output import logger
from raytrain.state.messages import Request, WorkerResult

LATE_SECONDS = 60.0


def ask(
    pool: Pool,
    request: Request,
    stop: StopCondition,
    limit_seconds: float,
    late_seconds: float = LATE_SECONDS,
) -> WorkerResult | WorkerLost | Silence | None:
    """The answer, or the silence once that is over the limit. None if interrupted.

    Once the time budget is spent, it waits `late_seconds` more, for a worker and for its answer together.
    """
    asked, tries, is_named, deadline = None, 0, False, math.inf
    started = time.monotonic()
    while not stop.is_interrupted:
        pool.want(1)
        if asked is None and (asked := next(iter(pool.slots()), None)):
            pool.send(asked, request)
        for slot, answer in pool.receive(POLL_SECONDS):
            if slot == asked:
                asked, tries = None, tries + 1
                if tries == TRIES or (isinstance(answer, WorkerResult) and not answer.is_io_error):
                    return answer
        if stop.must_stop():
            deadline = min(deadline, time.monotonic() + late_seconds)
        silence = pool.silences().get(asked or "")
        if time.monotonic() > deadline:
            return silence or Silence(time.monotonic() - started)
        if silence and silence.seconds > limit_seconds:
            return silence
        if silence and silence.seconds > SILENT_SECONDS and not is_named:
            is_named = True
            logger.warning(f"a worker {silence}\nIf it hangs, --trial-timeout would end the wait")
    return None


def why_unanswered(answer: WorkerLost | Silence) -> str:
    return f"its worker {answer}" if isinstance(answer, Silence) else answer.reason
