"""Having any one slot answer a request that belongs to no trial's training."""

import math
import time
from collections.abc import Collection

from raytrain.cluster.pool import POLL_SECONDS, Pool
from raytrain.driver.retries import TRIES
from raytrain.driver.stopping import StopCondition
from raytrain.messages import End, FirstRequest, Stalled, WorkerLost, WorkerResult
from raytrain.output import logger

LATE_SECONDS = 60.0
# How long a host gets to say where the trials were that it has killed.
_LAST_WORDS_SECONDS = 2.0


def ask(
    pool: Pool, request: FirstRequest, stop: StopCondition, late_seconds: float = LATE_SECONDS
) -> WorkerResult | WorkerLost | None:
    """None if interrupted.

    Once the time budget is spent, it waits `late_seconds` more, for a worker and for its answer together.
    """
    asked, tries, deadline = None, 0, math.inf
    while not stop.is_interrupted and time.monotonic() < deadline:
        pool.want(1)
        if asked is None and (asked := next(iter(pool.slots()), None)):
            pool.send(asked, request)
        for slot, answer in pool.receive(POLL_SECONDS):
            if slot == asked and isinstance(answer, Stalled):
                logger.warning(f"a worker {answer}\nIf it hangs, --trial-timeout would end the wait")
            elif slot == asked and not isinstance(answer, Stalled):
                pool.send(slot, End())
                asked, tries = None, tries + 1
                may_pass = answer.is_io_error if isinstance(answer, WorkerResult) else not answer.is_timeout
                if tries == TRIES or not may_pass:
                    return answer
        if stop.must_stop():
            deadline = min(deadline, time.monotonic() + late_seconds)
    reasons = abandon(pool, [asked] if asked else [])
    return None if stop.is_interrupted else WorkerLost(reasons.get(asked or "", "no worker was free"), False)


def abandon(pool: Pool, slots: Collection[str]) -> dict[str, str]:
    """Kill what these slots are on. Gives, where it can be had, how long each was silent and where it was."""
    reasons: dict[str, str] = {}
    for slot in slots:
        pool.send(slot, End())
    deadline = time.monotonic() + _LAST_WORDS_SECONDS
    while len(reasons) < len(slots) and time.monotonic() < deadline:
        answers = pool.receive(POLL_SECONDS)
        reasons |= {slot: a.reason for slot, a in answers if slot in slots and isinstance(a, WorkerLost)}
    return {slot: reasons.get(slot, "its worker does not answer") for slot in slots}
