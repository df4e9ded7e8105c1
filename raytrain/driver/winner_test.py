"""Scoring the winner once more, in a clean state and on the test split, and drawing its figures."""

import time
from collections.abc import Callable

from raytrain.cluster.pool import Pool, Silence, WorkerLost
from raytrain.driver.retries import TRIES
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.output import logger
from raytrain.state.messages import Request, TestRequest, WorkerResult
from raytrain.state.sweep_state import TestResult

_POLL_SECONDS = 0.2
# With the time budget spent, the test may take this long, and as long again as some evaluations.
_LATE_SECONDS, _LATE_EVALUATIONS = 60.0, 3


def test_winner(
    store: TrialStore, stop: StopCondition, pool: Callable[[], Pool], limit_seconds: float
) -> None:
    """Does nothing if these weights have been tested."""
    state, winner = store.state, store.state.winner()
    if not (winner and winner.weights and winner.best) or state.test_result_of(winner):
        return
    if stop.must_stop():
        each = winner.seconds.get("evaluation", 0) / len(winner.evaluations) + winner.seconds.get("setup", 0)
        limit_seconds = min(limit_seconds, _LATE_SECONDS + _LATE_EVALUATIONS * each)
    config, checksum = state.config_of(winner.best_segment), store.data_checksum(winner.best_segment)
    request = TestRequest(winner.id, config, state.file(winner.weights), winner.best.step, checksum)
    answer = ask(pool(), request, stop, limit_seconds)
    if isinstance(answer, Silence):
        logger.warning(f"the winner was not tested: its worker {answer}")
    elif isinstance(answer, WorkerResult):
        store.receive(answer)
        if answer.damaged_file:
            logger.warning(f"the winner was not tested: {answer.damaged_file} is missing or damaged")
            return
        figures = store.figures(winner, answer)
        state.test_result = TestResult(winner.weights, answer.test, figures, answer.input_spec, answer.val)
        if failure := answer.failure:
            logger.warning(f"the winner could not be tested.\n{failure.traceback or failure.message}")


def ask(
    pool: Pool, request: Request, stop: StopCondition, limit_seconds: float
) -> WorkerResult | WorkerLost | Silence | None:
    """The answer of any one slot, or its silence once that is over the limit. None if interrupted."""
    asked, losses, started = None, 0, time.monotonic()
    while not stop.is_interrupted:
        pool.want(1)
        if asked is None and (asked := next(iter(pool.slots()), None)):
            pool.send(asked, request)
        for slot, answer in pool.receive(_POLL_SECONDS):
            if slot == asked:
                asked, losses = None, losses + 1
                if isinstance(answer, WorkerResult) or losses == TRIES:
                    return answer
        # The wait for a worker counts only against the time budget.
        waited = time.monotonic() - started if stop.must_stop() else 0.0
        if (silence := pool.silences().get(asked or "", Silence(waited))).seconds > limit_seconds:
            return silence
    return None
