"""The evaluations of scripts, each start of which reports from number 1 again."""

from dataclasses import replace

from raytrain.messages import WorkerResult
from raytrain.state.objective import Objective
from raytrain.state.trial import Evaluation, Trial


class ScriptRuns:
    """The scheduler hears each number once, and a trial's score is that of the run whose files it keeps."""

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        # Each trial or averaged run that a worker is on maps to the evaluations of its present start.
        self._reported: dict[tuple[str, str], list[Evaluation]] = {}

    def start(self, trial: Trial) -> None:
        self._reported[trial.id, trial.run_name], trial.step, trial.weights = [], 0, None

    def record(self, trial: Trial, result: WorkerResult, is_heard: bool) -> bool:
        """Gives True if the result has news for the scheduler, which hears nothing unless `is_heard`."""
        reported, is_new = self._reported[trial.id, trial.run_name], False
        trial.step = result.step
        if result.amended and reported:
            amended = replace(reported[-1], scores=result.amended.scores)
            if trial.evaluations[-1:] == reported[-1:]:
                trial.evaluations[-1] = amended
            reported[-1] = amended
        if result.evaluation:
            reported.append(replace(result.evaluation, seconds=sum(trial.seconds.values())))
            if is_new := is_heard and result.evaluation.number > reached(trial.evaluations):
                trial.evaluations.append(reported[-1])
        if trial.status == "stopped" and reached(reported) < reached(trial.curve):
            # It was stopped while it was catching up. Its score stays, but these files do not belong to that.
            trial.step = trial.curve[-1].step
            return False
        if result.has_exited and result.weights:
            trial.weights = result.weights.name
        # The earlier run's score stands until this one has caught up, or has replaced that run's files.
        has_news = result.evaluation or result.amended
        if result.has_exited or (has_news and reached(reported) >= reached(trial.curve)):
            trial.latest_run = None if reported == trial.evaluations else list(reported)
            trial.rescore(self._objective)
        return is_new


def reached(evaluations: list[Evaluation]) -> int:
    """A report from before any training has the number 0."""
    return evaluations[-1].number if evaluations else -1
