"""Between a trial and its worker: making requests, recording results, and bounding the trial's files."""

import math
from dataclasses import replace

from raytrain.config.trees import within
from raytrain.errors import Failure
from raytrain.output import logger
from raytrain.state.messages import StartRequest, TrainRequest, WorkerResult
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Evaluation, Trial
from raytrain.state.writer import StateWriter

# Short enough to answer Ctrl-C, and long enough to hide the round trip.
_REQUEST_SECONDS = 1.0
# The older one stands in if the newest is damaged.
_CHECKPOINTS_PER_TRIAL = 2


class TrialStore:
    """The only place where a worker's result enters the state."""

    def __init__(
        self, state: SweepState, writer: StateWriter, data_checksum: str | None, figures_at_end: bool
    ) -> None:
        self.state, self.writer = state, writer
        self._data_checksum, self._figures_at_end = data_checksum, figures_at_end
        self._shown: set[str] = set()

    def request(self, trial: Trial) -> TrainRequest:
        """For a worker that is on the trial already."""
        spec, is_seed_run = self.state.spec, bool(trial.source_trial)
        cost = spec.objective.cost(trial.best.objective if trial.best else None)
        figures_at_end = self._figures_at_end and not is_seed_run
        cost_to_beat = -math.inf if is_seed_run else cost
        return TrainRequest(trial.id, _REQUEST_SECONDS, not spec.is_sweep, figures_at_end, cost_to_beat)

    def start_request(self, trial: Trial) -> StartRequest:
        segment = trial.segments[-1]
        request = StartRequest(**vars(self.request(trial)), config=self.state.config_of(segment))
        request.data_checksum = self.data_checksum(segment)
        while trial.checkpoints and not request.checkpoint:
            request.checkpoint = self.writer.get(trial.checkpoints[-1])
            if not request.checkpoint:
                damaged = trial.checkpoints.pop()
                fallback = trial.checkpoints[-1] if trial.checkpoints else "the start"
                logger.warning(f"{damaged} is missing or damaged. {trial.id} goes on from {fallback}")
        return request

    def data_checksum(self, segment: ConfigSegment) -> str | None:
        """Of the driver's data, unless these settings load other data."""
        has_own = any(within(key, *self.state.spec.data_keys) for key in segment.values)
        return None if has_own else self._data_checksum

    def record_time(self, trial: Trial, result: WorkerResult) -> None:
        for timer, seconds in result.seconds.items():
            trial.seconds[timer] = trial.seconds.get(timer, 0.0) + seconds
        trial.items += result.items
        trial.peak_memory_bytes = max(trial.peak_memory_bytes, result.peak_memory_bytes)

    def record_result(self, trial: Trial, result: WorkerResult) -> bool:
        """Store the result. Gives True if it holds a new evaluation."""
        if result.total_steps:
            trial.step, trial.total_steps = result.step, result.total_steps
            trial.reset_steps, trial.parameter_count = result.reset_steps, result.parameter_count
        checkpoint = None
        if result.checkpoint:
            name = f"checkpoints/{trial.id}-{trial.step}.safetensors"
            checkpoint = self.writer.put(name, result.checkpoint)
            trial.checkpoints = [*(name for name in trial.checkpoints if name != checkpoint), checkpoint]
        trial.figures |= self.figures(trial, result)
        evaluation = result.evaluation
        if not evaluation or evaluation.step <= _known_until(trial):
            return False
        segment, seconds = len(trial.segments) - 1, sum(trial.seconds.values())
        evaluation = replace(evaluation, segment=segment, seconds=seconds, checkpoint=checkpoint)
        self._add_evaluation(trial, evaluation, result.weights)
        return True

    def _add_evaluation(self, trial: Trial, evaluation: Evaluation, weights: bytes | None) -> None:
        cost = self.state.spec.objective.cost
        trial.evaluations.append(evaluation)
        if not trial.best or cost(evaluation.objective) < cost(trial.best.objective):
            trial.best_index = len(trial.evaluations) - 1
            name = f"weights/{trial.id}-{trial.step}.safetensors"
            trial.weights = self.writer.put(name, weights) if weights else None

    def figures(self, trial: Trial, result: WorkerResult) -> dict[str, str]:
        """Store the result's figures, and give their files by name."""
        if result.figures_failure and self._is_new(result.figures_failure):
            failure = result.figures_failure
            logger.warning(f"the figures of {trial.id} failed.\n{failure.traceback or failure.message}")
        return {
            name: self.writer.put(f"figures/{trial.id}-{result.step or 'best'}-{number}.png", content)
            for number, (name, content) in enumerate(result.figures.items())
        }

    def show_traceback(self, failure: Failure) -> None:
        if failure.traceback and self._is_new(failure):
            logger.info(failure.traceback)

    def _is_new(self, failure: Failure) -> bool:
        is_new = failure.signature not in self._shown
        self._shown.add(failure.signature)
        return is_new

    def trim_checkpoints(self, trial: Trial, pinned: str | None) -> None:
        recent = trial.checkpoints[-_CHECKPOINTS_PER_TRIAL:]
        trial.checkpoints = [name for name in trial.checkpoints if name in recent or name == pinned]

    def close(self, trial: Trial) -> None:
        """Drop the files that nothing needs now that the trial has ended. A single run can go on later."""
        state = self.state
        if not state.spec.is_sweep:
            return
        trial.checkpoints = []
        kept = {other.id for other in [*state.candidates()[:1], *state.finalists()]}
        for other in state.trials:
            is_kept = other.id in kept or (other.is_baseline and other.objective is not None)
            if other.status != "running" and not is_kept:
                other.weights = None


def _known_until(trial: Trial) -> int:
    """Evaluations up to this step are repeats: the trial is catching up after a damaged checkpoint."""
    last = trial.evaluations[-1] if trial.evaluations else None
    return last.step if last and last.segment == len(trial.segments) - 1 else trial.segments[-1].step
