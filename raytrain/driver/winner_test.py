"""Scoring the winner, the user's own config and post-hoc averages in a clean state, and on the test split."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.cluster.pool import Pool
from raytrain.driver.asking import LATE_SECONDS, ask
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.output import logger
from raytrain.state.files import File
from raytrain.state.messages import RefineRequest, TestRequest, WorkerResult
from raytrain.state.sweep_state import Refinement, TestResult
from raytrain.state.trial import ConfigSegment, Trial

# With the time budget spent, a test also gets the time of this many evaluations.
_LATE_EVALUATIONS = 3
# A worker holds them all in memory.
_MOST_SNAPSHOTS = 16


@dataclass(frozen=True)
class Tester:
    store: TrialStore
    stop: StopCondition
    pool: Callable[[], Pool]

    def test_winner(self) -> None:
        """Weights that have been tested are not tested again. Only the winner's figures are drawn."""
        state, winner = self.store.state, self.store.state.winner()
        if winner and winner.weights and winner.best and not state.test_result_of(winner):
            request = self._request(winner, winner.best_segment, winner.weights, winner.best.step)
            state.test_result = self._tested("the winner", winner, request)
        result, written, weights = state.test_result_of(winner), state.as_written(), state.written_weights()
        is_comparable = result and result.test and state.baseline and state.baseline.status == "completed"
        if (
            is_comparable
            and written
            and weights
            and not (state.written_test_result() or self.stop.is_interrupted)
        ):
            request = self._request(
                state.trials[0], state.trials[0].best_segment, weights, written.step, False
            )
            state.baseline_test = self._tested("the baseline", state.trials[0], request)

    def refine_winner(self) -> None:
        state, winner = self.store.state, self.store.state.winner()
        if not winner or state.winners_refinement():
            return
        if not winner.kept:
            return logger.warning(f"{winner.id} has kept no snapshot, so its EMA cannot be refined")
        kept = winner.kept[:: -math.ceil(len(winner.kept) / _MOST_SNAPSHOTS)][::-1]
        files, shared = [state.file(each.file) for each in kept], dict[str, File]()
        for file in files:
            file.needs = {role: shared.setdefault(needed.name, needed) for role, needed in file.needs.items()}
        objective, segment = state.spec.objective, winner.segments[-1]
        config, checksum = state.config_of(segment), self.store.data_checksum(segment)
        request = RefineRequest(
            winner.id, config, kept, files, objective, winner.standing(objective), checksum
        )
        logger.info(f"Rebuilding averages of other lengths from {len(kept)} snapshots of {winner.id}")
        answer = self._answer("the post-hoc EMA", winner, request)
        if answer and not answer.failure:
            state.refinement = refinement = Refinement(kept[-1], answer.found)
            if answer.weights:
                test = self._request(winner, segment, answer.weights.name, kept[-1].step, False)
                tested = self._tested("the best average", winner, test)
                refinement.result = tested or TestResult(answer.weights.name)

    def _request(
        self, trial: Trial, segment: ConfigSegment, weights: str, step: int, wants_figures: bool = True
    ) -> TestRequest:
        state, checksum = self.store.state, self.store.data_checksum(segment)
        return TestRequest(
            trial.id, state.config_of(segment), state.file(weights), step, checksum, wants_figures
        )

    def _tested(self, who: str, trial: Trial, request: TestRequest) -> TestResult | None:
        answer = self._answer(who, trial, request)
        # Without a result, the next command tries again.
        if not answer or (answer.failure and (answer.val is None or answer.is_io_error)):
            return None
        figures = self.store.figures(trial, answer)
        return TestResult(request.weights.name, answer.test, figures, answer.input_spec, answer.val)

    def _answer(self, who: str, trial: Trial, request: TestRequest | RefineRequest) -> WorkerResult | None:
        each = trial.seconds.get("evaluation", 0) / len(trial.evaluations) + trial.seconds.get("setup", 0)
        answer = ask(self.pool(), request, self.stop, LATE_SECONDS + _LATE_EVALUATIONS * each)
        if not isinstance(answer, WorkerResult):
            if answer:
                logger.warning(f"{who} was not tested: {answer.in_full}")
            return None
        self.store.receive(answer)
        self.store.record_output(trial, answer)
        if answer.damaged_file:
            logger.warning(f"{who} was not tested: {answer.damaged_file} is missing or damaged")
            return None
        if failure := answer.failure:
            logger.warning(f"{who} could not be tested.\n{failure.traceback or failure.message}")
        return answer
