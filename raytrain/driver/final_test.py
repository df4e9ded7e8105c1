"""Scoring the winner, the user's own config and post-hoc averages in a clean state, and on the test split."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from raytrain.cluster.pool import Pool
from raytrain.driver.checks import LATE_SECONDS, ask
from raytrain.driver.recorder import Recorder
from raytrain.messages import RefineRequest, TestRequest, WorkerResult
from raytrain.output import logger
from raytrain.state.findings import Refinement, TestResult
from raytrain.state.trial import ConfigSegment, Trial
from raytrain.stopping import StopCondition
from raytrain.storage.files import File

# With the time budget spent, a test also gets the time of this many evaluations.
_LATE_EVALUATIONS = 3
# A worker holds them all in memory.
_MOST_SNAPSHOTS = 16


@dataclass(frozen=True)
class Tester:
    recorder: Recorder
    stop: StopCondition
    pool: Callable[[], Pool]

    def test_winner(self) -> None:
        """Weights that have been tested are not tested again. Only the winner's figures are drawn."""
        state, winner = self.recorder.state, self.recorder.state.winner()
        if winner and winner.weights and winner.best and not state.test_result_of(winner):
            request = self._request(winner, winner.best_segment, winner.weights, winner.best.step)
            state.test_result = self._tested("the winner", winner, request)
        result, own, weights = state.test_result_of(winner), state.baseline_best(), state.baseline_weights()
        is_comparable = result and result.test and state.baseline and state.baseline.status == "completed"
        if (
            is_comparable
            and own
            and weights
            and not (state.baseline_test_result() or self.stop.is_interrupted)
        ):
            request = self._request(state.trials[0], state.trials[0].best_segment, weights, own.step, False)
            state.baseline_test = self._tested("the baseline", state.trials[0], request)

    def refine_winner(self) -> None:
        state, winner = self.recorder.state, self.recorder.state.winner()
        if not winner or state.winners_refinement():
            return
        if not winner.snapshots:
            return logger.warning(f"{winner.id} has kept no snapshot, so its EMA cannot be refined")
        snapshots = winner.snapshots[:: -math.ceil(len(winner.snapshots) / _MOST_SNAPSHOTS)][::-1]
        files, shared = [state.file(each.file) for each in snapshots], dict[str, File]()
        for file in files:
            file.needs = {role: shared.setdefault(needed.name, needed) for role, needed in file.needs.items()}
        objective, segment = state.spec.objective, winner.segments[-1]
        config, checksum = state.config_of(segment), self.recorder.data_checksum(segment)
        request = RefineRequest(
            winner.id, config, snapshots, files, objective, winner.rank_key(objective), checksum
        )
        logger.info(f"Rebuilding averages of other lengths from {len(snapshots)} snapshots of {winner.id}")
        answer = self._answer("the post-hoc EMA", winner, request)
        if answer and not answer.failure:
            state.refinement = refinement = Refinement(snapshots[-1], answer.found)
            if answer.weights:
                test = self._request(winner, segment, answer.weights.name, snapshots[-1].step, False)
                tested = self._tested("the best average", winner, test)
                refinement.result = tested or TestResult(answer.weights.name)

    def _request(
        self, trial: Trial, segment: ConfigSegment, weights: str, step: int, wants_figures: bool = True
    ) -> TestRequest:
        state, checksum = self.recorder.state, self.recorder.data_checksum(segment)
        return TestRequest(
            trial.id, state.config_of(segment), state.file(weights), step, checksum, wants_figures
        )

    def _tested(self, who: str, trial: Trial, request: TestRequest) -> TestResult | None:
        answer = self._answer(who, trial, request)
        # Without a result, the next command tries again.
        if not answer or (answer.failure and (answer.val is None or answer.is_io_error)):
            return None
        figures = self.recorder.figures(trial, answer)
        return TestResult(request.weights.name, answer.test, figures, answer.input_spec, answer.val)

    def _answer(self, who: str, trial: Trial, request: TestRequest | RefineRequest) -> WorkerResult | None:
        each = trial.seconds.get("evaluation", 0) / len(trial.evaluations) + trial.seconds.get("setup", 0)
        answer = ask(self.pool(), request, self.stop, LATE_SECONDS + _LATE_EVALUATIONS * each)
        if not isinstance(answer, WorkerResult):
            if answer:
                logger.warning(f"{who} was not tested: {answer.in_full}")
            return None
        self.recorder.receive(answer)
        self.recorder.record_output(trial, answer)
        if answer.damaged_file:
            logger.warning(f"{who} was not tested: {answer.damaged_file} is missing or damaged")
            return None
        if failure := answer.failure:
            logger.warning(f"{who} could not be tested.\n{failure.traceback or failure.message}")
        return answer
