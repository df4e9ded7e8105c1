"""Between a trial and its worker: making requests, recording results, and bounding the trial's files."""

import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from raytrain.config.trees import within
from raytrain.driver.plan import Plan
from raytrain.driver.script_runs import ScriptRuns, reached
from raytrain.driver.writer import StateWriter
from raytrain.errors import Failure, RunError
from raytrain.messages import StartRequest, TrainRequest, WorkerLost, WorkerResult
from raytrain.output import logger
from raytrain.state.objective import WORST_POSSIBLE, RankKey
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Evaluation, Trial

# A request is short enough to answer Ctrl-C, and long enough to hide the round trip.
_REQUEST_SECONDS = 1.0
# The older one stands in if the newest is damaged.
_CHECKPOINTS_PER_TRIAL = 2


class Recorder:
    """The only place where a worker's result enters the state."""

    def __init__(
        self,
        state: SweepState,
        writer: StateWriter,
        plan: Plan,
        figures_at_end: bool,
        shown: Iterable[str] = (),
    ) -> None:
        """`shown` has the messages that the user has seen already."""
        self.state, self.writer, self._logs = state, writer, writer.logs
        self._data_checksum, self._figures_at_end = plan.preflight.data_checksum, figures_at_end
        self.trainable, self._may_pause = plan.trainable, plan.trainable.has_checkpoints
        self._scripts = None if plan.trainable.has_checkpoints else ScriptRuns(state.spec.objective)
        self._shown = set(shown)
        # Settings that workers have asked for. They hold for this command, and change no result.
        self._overrides: dict[str, Any] = {}
        # The ended trials that still have their weights.
        self._holders = [trial for trial in state.trials if trial.status != "running" and trial.weights]

    def request(self, trial: Trial, wait_at: float) -> TrainRequest:
        """For a worker that is on the trial already."""
        spec, is_seed_run = self.state.spec, bool(trial.source_trial)
        may_win = not is_seed_run and trial.proxy is None
        figures_at_end = self._figures_at_end and may_win
        request = TrainRequest(trial.id, _REQUEST_SECONDS, may_win, figures_at_end, spec.objective)
        request.is_baseline = trial.is_baseline
        if not is_seed_run:
            request.to_beat = self._to_beat(trial.best)
        if trial.is_baseline and spec.baseline_sets:
            request.baseline_sets = spec.baseline_sets
            request.baseline_to_beat = self._to_beat(trial.best_among(spec.objective, spec.baseline_sets))
        if self._scripts:
            request.wait_at = max(wait_at, reached(trial.evaluations) + 1)
        else:
            # While a trial repeats evaluations, the worker cannot know which of them count.
            request.wait_at = 0 if trial.step < _known_until(trial) else wait_at
        return request

    def _to_beat(self, score: Evaluation | None) -> RankKey:
        """Under any rule but "best", a trial keeps the weights of its last evaluation."""
        objective = self.state.spec.objective
        return objective.rank_key(score.metrics) if score and objective.score == "best" else WORST_POSSIBLE

    def start_request(self, trial: Trial, wait_at: float) -> StartRequest:
        segment = trial.segments[-1]
        if self._scripts:
            self._scripts.start(trial)
        elif not self._may_pause:
            trial.step = 0
        elif trial.evaluations and not trial.evaluations[-1].checkpoint:
            # The trial repeats that evaluation, and the worker cannot know that it does not count.
            wait_at = 0
        return StartRequest(
            **vars(self.request(trial, wait_at)),
            config=self.state.config_of(replace(segment, values=segment.values | self._overrides)),
            params=segment.params,
            run_name=trial.run_name,
            proxy=trial.proxy,
            checkpoint=self.state.file(trial.checkpoints[-1])
            if trial.checkpoints and self._may_pause
            else None,
            data_checksum=self.data_checksum(segment),
            must_be_exact=self.state.spec.is_sweep,
        )

    def never_pause(self, reason: str | None) -> None:
        """With a reason, trials continue from their start. A single run has no rival, and resumes."""
        if reason and self._may_pause and self.state.spec.is_sweep:
            self._may_pause = False
            logger.warning(
                f"a pause would change a trial: {reason}. So a trial that is paused or interrupted continues "
                "from its start, which takes longer. To avoid that, keep all state in buffers, or in "
                "attributes that are numbers, lists, dicts, "
                "tensors or generators, and give a stream `state_dict`. "
                "In loader workers, draw from the global generators"
            )

    def restart_with(self, trial: Trial, overrides: dict[str, Any]) -> None:
        """The steps since its last evaluation may have been wrong, so their losses are logged anew."""
        self._overrides |= overrides
        last = len(trial.segments) - 1, _known_until(trial)
        trial.log_points = [point for point in trial.log_points if (point.segment, point.step) <= last]

    def drop_damaged(self, trial: Trial, name: str) -> None:
        """The trial's newest checkpoint is that file, or needs it."""
        self.writer.discard(name)
        trial.checkpoints, trial.step = trial.checkpoints[:-1], 0
        fallback = trial.checkpoints[-1] if trial.checkpoints else "the start"
        logger.warning(f"{name} is missing or damaged. {trial.id} goes on from {fallback}")

    def data_checksum(self, segment: ConfigSegment) -> str | None:
        """Of the driver's data, unless these settings load other data."""
        has_own = any(within(key, *self.state.spec.data_keys) for key in segment.values)
        return None if has_own else self._data_checksum

    def receive(self, result: WorkerResult) -> None:
        """Take charge of a result's files, whether or not the result counts."""
        if result.storage_error:
            raise RunError(f"{result.storage_error}. The same command goes on from the last save")
        result.show_messages(self._shown)
        self.never_pause(result.why_unsaved)
        for file in result.files():
            self.writer.adopt(file.name)
            if file.needs:
                self.state.needs[file.name] = {role: other.name for role, other in file.needs.items()}

    def record_time(self, trial: Trial, result: WorkerResult) -> None:
        for timer, seconds in result.seconds.items():
            trial.seconds[timer] = trial.seconds.get(timer, 0.0) + seconds
        trial.items += result.items
        trial.peak_memory_bytes = max(trial.peak_memory_bytes, result.peak_memory_bytes)
        for owner in self.state.trials + self.state.seed_runs if trial.run_name else []:
            if owner.id == trial.id:
                self.record_time(owner, result)

    def record_output(self, trial: Trial, result: WorkerResult) -> None:
        if result.output:
            self._logs.add(trial.id, result.output)

    def record_unheard(self, trial: Trial, result: WorkerResult) -> None:
        """What a script reports and saves after it was stopped is no news for the scheduler."""
        if self._scripts:
            self._scripts.record(trial, result, is_heard=False)
            self.writer.changed()

    def record_loss(self, trial: Trial, lost: WorkerLost) -> None:
        self._logs.add(trial.id, lost.output + _stamped(trial, f"is cut off: {lost.in_full}"))

    def record_result(self, trial: Trial, result: WorkerResult) -> bool:
        """Store the result. Gives True if it holds a new evaluation."""
        if self._scripts:
            return self._scripts.record(trial, result, is_heard=True)
        # A trial that fails as it is built knows nothing of its checkpoint's step.
        if result.total_steps:
            trial.step, trial.total_steps, trial.epoch_steps = (
                result.step,
                result.total_steps,
                result.epoch_steps,
            )
            trial.reset_steps, trial.parameter_count = result.reset_steps, result.parameter_count
        if checkpoint := result.checkpoint.name if result.checkpoint else None:
            trial.checkpoints = [*trial.checkpoints, checkpoint]
        if result.snapshot_ref and result.snapshot:
            earlier = [each for each in trial.snapshots if each.step < result.snapshot_ref.step]
            trial.snapshots = [*earlier, replace(result.snapshot_ref, file=result.snapshot.name)]
        trial.figures |= self.figures(trial, result)
        segment, points = len(trial.segments) - 1, trial.log_points
        # After a crash, some steps are trained again.
        known = max(_known_until(trial), points[-1].step if points and points[-1].segment == segment else 0)
        if not trial.source_trial:
            points += [replace(point, segment=segment) for point in result.log_points if point.step > known]
        if not result.evaluation or result.evaluation.step <= _known_until(trial):
            return False
        seconds = sum(trial.seconds.values())
        evaluation = replace(result.evaluation, segment=segment, seconds=seconds, checkpoint=checkpoint)
        self._add_evaluation(trial, evaluation, result)
        return True

    def _add_evaluation(self, trial: Trial, evaluation: Evaluation, result: WorkerResult) -> None:
        objective, sets = self.state.spec.objective, self.state.spec.baseline_sets
        if not trial.best or objective.rank_key(evaluation.metrics) < self._to_beat(trial.best):
            trial.best_index = len(trial.evaluations)
            trial.weights = result.weights.name if result.weights else None
        trial.evaluations.append(evaluation)
        if objective.score == "mean":
            trial.rescore(objective)
        own = trial.best_among(objective, sets) if trial.is_baseline and sets else None
        if own and own.step == evaluation.step:
            file = result.baseline_weights or result.weights
            trial.baseline_weights = file.name if file else None

    def figures(self, trial: Trial, result: WorkerResult) -> dict[str, str]:
        """The files of the result's figures, by name."""
        if result.figures_failure and self._is_new(result.figures_failure):
            failure = result.figures_failure
            logger.warning(f"the figures of {trial.id} failed.\n{failure.traceback or failure.message}")
        return {name: file.name for name, file in result.figures.items()}

    def show_traceback(self, failure: Failure) -> None:
        if failure.traceback and not failure.is_input_error and self._is_new(failure):
            logger.info(failure.traceback)

    def _is_new(self, failure: Failure) -> bool:
        is_new = failure.signature not in self._shown
        self._shown.add(failure.signature)
        return is_new

    def trim_checkpoints(self, trial: Trial, pinned: str | None) -> None:
        recent = trial.checkpoints[-_CHECKPOINTS_PER_TRIAL:]
        trial.checkpoints = [name for name in trial.checkpoints if name in recent or name == pinned]

    def close(self, trial: Trial) -> None:
        """Drop the files that nothing needs now that the trial has ended. A single run can go on later.

        A trial that may yet win keeps its best weights, its snapshots and its last checkpoint.
        """
        cause = f": {trial.failure.in_full}" if trial.failure else ""
        self._logs.add(trial.id, _stamped(trial, f"{trial.status} {trial.position}{cause}"), is_last=True)
        if not self.state.spec.is_sweep:
            return
        # An audit begins a run anew that was stopped halfway.
        trial.runs = [run for run in trial.runs if run.status != "running"]
        for run in trial.runs:
            run.drop_files()
        if trial.source_trial:
            trial.drop_files()
            return
        trial.checkpoints = trial.checkpoints[-1:]
        # An audit has reopened some.
        holders = [other for other in self._holders if other.status != "running" and other is not trial]
        holders = sorted([*holders, trial], key=lambda each: (len(each.id), each.id))
        # Only the trials with weights can be finalists, so the cost does not grow with the sweep.
        rivals = replace(
            self.state,
            trials=[*filter(None, [self.state.baseline]), *(t for t in holders if not t.is_baseline)],
        )
        ended = rivals.candidates()
        kept = {other.id for other in [*ended[:1], *rivals.finalists(), *rivals.pareto_front(ended)]}
        for other in holders:
            if not (other.id in kept or (other.is_baseline and other.objective is not None)):
                other.drop_files()
        self._holders = [other for other in holders if other.weights]


def _stamped(trial: Trial, line: str) -> str:
    return f"{time.strftime('%H:%M:%S')} {trial.id} {line}\n"


def _known_until(trial: Trial) -> int:
    """Evaluations up to this step are repeats: the trial is catching up from an earlier checkpoint."""
    last = trial.evaluations[-1] if trial.evaluations else None
    return last.step if last and last.segment == len(trial.segments) - 1 else trial.segments[-1].step
