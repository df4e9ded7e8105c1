"""Scoring the winner once more, in a clean state and on the test split, and drawing its figures."""

from collections.abc import Callable

from raytrain.cluster.pool import Pool
from raytrain.driver.asking import LATE_SECONDS, ask, why_unanswered
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.output import logger
from raytrain.state.messages import TestRequest, WorkerResult
from raytrain.state.sweep_state import TestResult

# With the time budget spent, the test also gets the time of this many evaluations.
_LATE_EVALUATIONS = 3


def test_winner(
    store: TrialStore, stop: StopCondition, pool: Callable[[], Pool], limit_seconds: float
) -> None:
    """Does nothing if these weights have been tested."""
    state, winner = store.state, store.state.winner()
    if not (winner and winner.weights and winner.best) or state.test_result_of(winner):
        return
    each = winner.seconds.get("evaluation", 0) / len(winner.evaluations) + winner.seconds.get("setup", 0)
    config, checksum = state.config_of(winner.best_segment), store.data_checksum(winner.best_segment)
    request = TestRequest(winner.id, config, state.file(winner.weights), winner.best.step, checksum)
    answer = ask(pool(), request, stop, limit_seconds, LATE_SECONDS + _LATE_EVALUATIONS * each)
    if not isinstance(answer, WorkerResult):
        if answer:
            logger.warning(f"the winner was not tested: {why_unanswered(answer)}")
        return
    store.receive(answer)
    if answer.damaged_file:
        logger.warning(f"the winner was not tested: {answer.damaged_file} is missing or damaged")
        return
    if failure := answer.failure:
        logger.warning(f"the winner could not be tested.\n{failure.traceback or failure.message}")
    # Without a result, the next command tries again.
    if not failure or (answer.val is not None and not answer.is_io_error):
        figures = store.figures(winner, answer)
        state.test_result = TestResult(winner.weights, answer.test, figures, answer.input_spec, answer.val)
