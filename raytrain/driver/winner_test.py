"""Scoring the winner and the user's own config once more, in a clean state and on the test split."""

from collections.abc import Callable

from raytrain.cluster.pool import Pool
from raytrain.driver.asking import LATE_SECONDS, ask, why_unanswered
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.output import logger
from raytrain.state.messages import TestRequest, WorkerResult
from raytrain.state.sweep_state import TestResult
from raytrain.state.trial import Trial

# With the time budget spent, a test also gets the time of this many evaluations.
_LATE_EVALUATIONS = 3


def test_winner(
    store: TrialStore, stop: StopCondition, pool: Callable[[], Pool], limit_seconds: float
) -> None:
    """Weights that have been tested are not tested again. Only the winner's figures are drawn."""
    state, winner = store.state, store.state.winner()

    def tested(who: str, trial: Trial, weights: str, step: int, wants_figures: bool) -> TestResult | None:
        each = trial.seconds.get("evaluation", 0) / len(trial.evaluations) + trial.seconds.get("setup", 0)
        config, checksum = state.config_of(trial.best_segment), store.data_checksum(trial.best_segment)
        request = TestRequest(trial.id, config, state.file(weights), step, checksum, wants_figures)
        answer = ask(pool(), request, stop, limit_seconds, LATE_SECONDS + _LATE_EVALUATIONS * each)
        if not isinstance(answer, WorkerResult):
            if answer:
                logger.warning(f"{who} was not tested: {why_unanswered(answer)}")
            return None
        store.receive(answer)
        if answer.damaged_file:
            logger.warning(f"{who} was not tested: {answer.damaged_file} is missing or damaged")
            return None
        if failure := answer.failure:
            logger.warning(f"{who} could not be tested.\n{failure.traceback or failure.message}")
        # Without a result, the next command tries again.
        if failure and (answer.val is None or answer.is_io_error):
            return None
        return TestResult(weights, answer.test, store.figures(trial, answer), answer.input_spec, answer.val)

    if winner and winner.weights and winner.best and not state.test_result_of(winner):
        state.test_result = tested("the winner", winner, winner.weights, winner.best.step, True)
    result, written, weights = state.test_result_of(winner), state.as_written(), state.written_weights()
    is_comparable = result and result.test and state.baseline and state.baseline.status == "completed"
    if is_comparable and written and weights and not (state.written_test_result() or stop.is_interrupted):
        state.baseline_test = tested("the baseline", state.trials[0], weights, written.step, False)
